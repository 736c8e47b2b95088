// The rows of A or the columns of B that one block multiplies, in f32.
#pragma once

#include "backends/cuda/kernels/store.cuh"

namespace meshmul::cuda {

using Four = f32::Run;

/// Positions count from the block's first line and first k. Beyond the edges there are zeros.
struct Panel {
  const float* corner;
  long line_stride, depth_stride;
  long lines, depth;

  DEVICE float at(int line, long k) const {
    return line < lines && k < depth ? corner[line * line_stride + k * depth_stride] : 0;
  }
};

DEVICE Panel panel_of(const Product& product, int array, const Tile& tile) {
  const Strides& strides = array == array_a ? product.a : product.b;
  const long first = array == array_a ? tile.row : tile.column;
  const auto* data = reinterpret_cast<const float*>(product.given.arrays[array]);
  return {data + tile.batch * strides.batch + first * strides.line + tile.first_k * strides.depth,
          strides.line, strides.depth,
          (array == array_a ? product.given.rows : product.given.columns) - first,
          tile.end_k - tile.first_k};
}

/// A step of 8 in depth, of a panel of 128 lines. Four more floats in a row keep transposing
/// stores out of each other's banks.
inline constexpr int step_depth = 8, step_pitch = sgemm_block.rows + 4;
struct alignas(16) Step {
  float at[step_depth * step_pitch];
};

/// Carries one step after another from a panel to shared memory, 16 bytes for each of 256 threads.
/// Those bytes lie along the depth or along the lines, as the operand does.
class Carrier {
 public:
  DEVICE Carrier(const Panel& panel, bool is_along_depth)
      : is_along_depth_(is_along_depth),
        lines_(static_cast<int>(smaller(panel.lines, sgemm_block.rows))),
        place_(opaque(is_along_depth ? thread_index() % 2 * 4 * step_pitch + thread_index() / 2
                                     : thread_index() / 32 * step_pitch + thread_index() % 32 * 4)),
        next_(panel.corner + line() * panel.line_stride + k() * panel.depth_stride),
        advance_(is_along_depth ? step_depth : step_depth * panel.depth_stride) {}

  DEVICE bool has_every_line() const { return lines_ == sgemm_block.rows; }

  /// Into registers, from a step that lies wholly within the panel.
  DEVICE void fetch_whole() {
    held_ = *reinterpret_cast<const Four*>(next_);
    next_ += advance_;
  }

  /// The same from any step, which has `depth` before the panel's end.
  DEVICE void fetch(int depth) {
    const int count =
        is_along_depth_ ? (line() < lines_ ? depth - k() : 0) : (k() < depth ? lines_ - line() : 0);
    if (count >= 4) return fetch_whole();
    UNROLLED for (int i = 0; i < 4; ++i)
      held_.at[i] = i < 3 && i < count ? next_[i] : 0;
    next_ += advance_;
  }

  DEVICE void deliver(Step& step) const {
    if (is_along_depth_) {
      UNROLLED for (int i = 0; i < 4; ++i)
        step.at[place_ + i * step_pitch] = held_.at[i];
    } else {
      *reinterpret_cast<Four*>(&step.at[place_]) = held_;
    }
  }

 private:
  // These are worked out where they are needed, to spare registers.
  DEVICE int line() const { return static_cast<int>(opaque(place_) % step_pitch); }
  DEVICE int k() const { return static_cast<int>(opaque(place_) / step_pitch); }

  bool is_along_depth_;
  int lines_;
  uint place_;
  const float* next_;
  long advance_;
  Four held_ = {};
};

/// A thread's eight values of one operand at one k: four from `first`, and four from `gap` further.
struct Fragment {
  Four halves[2];

  DEVICE void load(const Step& step, int k, int first, int gap) {
    UNROLLED for (int i = 0; i < 2; ++i)
      halves[i] = *reinterpret_cast<const Four*>(&step.at[k * step_pitch + first + i * gap]);
  }
};

/// Run 2 i + j of the sums has row i, and half j of the columns.
DEVICE void add_outer_product(float (&sums)[16][4], const Fragment& a, const Fragment& b) {
  UNROLLED for (int i = 0; i < 8; ++i) {
    UNROLLED for (int j = 0; j < 8; ++j) {
      float& sum = sums[2 * i + j / 4][j % 4];
      sum = fma(a.halves[i / 4].at[i % 4], b.halves[j / 4].at[j % 4], sum);
    }
  }
}

}  // namespace meshmul::cuda
