#include "backends/cpu/strassen_operand.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace meshmul::cpu {
namespace {

/// Elements that are scaled together: whole vectors, and a whole number of a panel's rows.
constexpr int64_t max_period = 64;
int64_t period_of(int64_t width) { return std::lcm<int64_t>(width, 16); }

template <class T>
void scale_panel(byte* panel, int64_t count, int64_t width, const double* norms, int64_t lines) {
  const int64_t period = period_of(width);
  T factors[max_period];
  for (int64_t i = 0; i < period; ++i) {
    const T norm = i % width < lines ? static_cast<T>(norms[i % width]) : 0;
    factors[i] = norm != 0 ? 1 / norm : 0;
  }
  T* values = reinterpret_cast<T*>(panel);
  if (width == 1) {
    for (int64_t i = 0; i < count; ++i) values[i] *= factors[0];
    return;
  }
  for (int64_t at = 0; at < count; at += period) {
    for (int64_t i = 0; i < period; ++i) values[at + i] *= factors[i];
  }
}

/// Magnitudes tell a line of zeros from one whose squares vanish.
struct Totals {
  double squares = 0, magnitudes = 0;
};

template <class T>
void add_panel(const byte* panel, int64_t count, int64_t width, Totals* totals, int64_t lines) {
  constexpr int64_t step = 16;
  const int64_t period = period_of(width);
  const T* values = reinterpret_cast<const T*>(panel);
  for (int64_t first = 0; first < period; first += step) {
    T squares[step] = {};
    T magnitudes[step] = {};
    for (int64_t at = first; at < count; at += period) {
      for (int64_t i = 0; i < step; ++i) {
        squares[i] += values[at + i] * values[at + i];
        magnitudes[i] += std::abs(values[at + i]);
      }
    }
    for (int64_t i = 0; i < step; ++i) {
      const int64_t line = (first + i) % width;
      if (line >= lines) continue;
      totals[line].squares += squares[i];
      totals[line].magnitudes += magnitudes[i];
    }
  }
}

}  // namespace

/// One thread's copies of the same piece of every block, in the packed format.
class StrassenOperand::Tiles {
 public:
  Tiles(const StrassenOperand& operand, Carver& carver)
      : operand_(operand),
        size_(itemsize(operand.type_)),
        lines_(operand.line_map_, operand.source_size_, operand.tile_lines_, carver),
        depth_(operand.depth_map_, operand.source_size_, operand.tile_depth_, carver),
        packer_(operand.format_, operand.tile_lines_, operand.tile_depth_, operand.packed_.width,
                carver),
        tiles_(carver.take(stride() * operand.parts_ * operand.parts_)) {}

  static size_t bytes_for(const StrassenOperand& operand) {
    Carver sizer;
    const Tiles sized(operand, sizer);
    return sizer.used();
  }

  int64_t panel_elements() const { return operand_.tile_depth_ * operand_.packed_.width; }
  /// From one tile to the next, which starts in another cache set.
  int64_t stride() const { return operand_.tile_lines_ * operand_.tile_depth_ * size_ + 256; }
  byte* panel(int64_t tile, int64_t line) const {
    return tiles_ + tile * stride() + line * operand_.tile_depth_ * size_;
  }

  /// What lies beyond the depth is zero; beyond the lines, zero or a copy of a line.
  void load(int64_t tile, const byte* data, Range lines, Range depth) {
    if (lines.size() < operand_.tile_lines_ || depth.size() < operand_.tile_depth_)
      std::memset(panel(tile, 0), 0, stride());
    if (lines.size() == 0 || depth.size() == 0) return;
    const Window across = lines_.window(lines);
    const Window along = depth_.window(depth);
    const int64_t width = operand_.packed_.width;
    const PackArgs args = {.source = data + across.origin + along.origin,
                           .lanes = across.axis,
                           .depth = along.axis,
                           .packed = panel(tile, 0),
                           .major = panel_elements() * size_,
                           .step = width * size_,
                           .width = width};
    width == 1 ? packer_.as_rows(args) : packer_.as_panels(args);
  }

 private:
  const StrassenOperand& operand_;
  int size_;
  AxisTable lines_, depth_;
  BlockPacker packer_;
  byte* tiles_;
};

StrassenOperand::StrassenOperand(const KernelSets& sets, const Matrices& array, bool is_b,
                                 int64_t lines, int64_t depth, DType type, int parts, Packed packed)
    : line_map_(is_b ? array.columns : array.rows),
      depth_map_(is_b ? array.rows : array.columns),
      source_size_(array.size()),
      lines_(lines),
      depth_(depth),
      type_(type),
      parts_(parts),
      packed_(packed),
      format_(sets, array.type, type, 1),
      summer_(find_summer(sets, type)) {
  // A tile is long where the source is contiguous, and all the tiles fit in the second-level cache.
  const int64_t unit = std::lcm<int64_t>(max_pack_lanes, packed.width);
  const int64_t elements = (32 << 10) / itemsize(type);
  if (array.run(depth_map_, depth) >= array.run(line_map_, lines)) {
    tile_lines_ = unit;
    tile_depth_ = even_piece(packed.depth, round_up(elements / unit, 16) + 16, 16);
  } else {
    tile_depth_ = packed.width == 1 ? 64 : 16;
    tile_lines_ = even_piece(packed.lines, round_up(elements / tile_depth_, unit) + unit, unit);
  }
}

std::optional<std::vector<double>> StrassenOperand::measure(const byte* data) const {
  // The slices do not depend on the threads, so neither do the norms.
  const int64_t slice_depth = round_up(ceil_div(depth_, 8), tile_depth_);
  const int64_t slices = tile_lines_ > tile_depth_ ? ceil_div(depth_, slice_depth) : 1;
  const int64_t strip = slices > 1 ? 8 * tile_lines_ : tile_lines_;
  std::vector<Totals> totals(slices * lines_);
  const double cycles = static_cast<double>(lines_) * static_cast<double>(depth_);
  const auto add = type_ == DType::f32 ? add_panel<float> : add_panel<double>;
  share_work(ceil_div(lines_, strip) * slices, cycles, Tiles::bytes_for(*this),
             [&](Carver& carver, TaskQueue& queue) {
               Tiles tiles(*this, carver);
               while (const auto task = queue.next()) {
                 const int64_t slice = *task % slices;
                 const Range depth =
                     Range{0, depth_}.piece(slice * slice_depth, slices > 1 ? slice_depth : depth_);
                 const Range own = Range{0, lines_}.piece(*task / slices * strip, strip);
                 for (int64_t k = depth.begin; k < depth.end; k += tile_depth_) {
                   for (int64_t first = own.begin; first < own.end; first += tile_lines_) {
                     const Range lines = own.piece(first, tile_lines_);
                     tiles.load(0, data, lines, depth.piece(k, tile_depth_));
                     for (int64_t i = 0; i < lines.size(); i += packed_.width)
                       add(tiles.panel(0, i), tiles.panel_elements(), packed_.width,
                           &totals[slice * lines_ + first + i], lines.size() - i);
                   }
                 }
               }
             });

  // The product of two norms stays far from the ends of the type's range.
  const double limit = type_ == DType::f32 ? 0x1p100 : 0x1p900;
  std::vector<double> norms(lines_);
  for (int64_t line = 0; line < lines_; ++line) {
    Totals total;
    for (int64_t slice = 0; slice < slices; ++slice) {
      total.squares += totals[slice * lines_ + line].squares;
      total.magnitudes += totals[slice * lines_ + line].magnitudes;
    }
    if (total.magnitudes == 0) continue;
    if (const bool is_safe = total.squares < limit && total.squares > 1 / limit; !is_safe)
      return std::nullopt;
    norms[line] = std::ldexp(1.0, std::ilogb(std::sqrt(2 * total.squares)));
  }
  return norms;
}

std::vector<double> StrassenOperand::profile(const byte* data,
                                             const std::vector<double>& norms) const {
  constexpr int64_t samples = 16;
  std::vector<double> shares(depth_);
  double total = 0;
  for (int64_t k = 0; k < depth_; ++k) {
    for (int64_t i = 0; i < samples; ++i) {
      const int64_t line = i * (lines_ - 1) / (samples - 1);
      if (norms[line] == 0) continue;
      union {
        float narrow;
        double wide;
      } value{};
      format_.mover.move(reinterpret_cast<byte*>(&value), data + line_map_(line) + depth_map_(k),
                         1);
      const double scaled = (type_ == DType::f32 ? value.narrow : value.wide) / norms[line];
      shares[k] += scaled * scaled;
    }
    total += shares[k];
  }
  for (double& share : shares) share /= total > 0 ? total : 1;
  return shares;
}

void StrassenOperand::pack(const byte* data, const std::vector<double>& norms, Parts lines,
                           Parts depth, const SumTable& table, byte* sums) const {
  const int64_t width = packed_.width;
  const int64_t step = width * itemsize(type_);
  const int64_t across = ceil_div(packed_.lines, tile_lines_);
  const int64_t along = ceil_div(packed_.depth, tile_depth_);
  const bool runs_along_lines = tile_lines_ > tile_depth_;
  const auto scale = type_ == DType::f32 ? scale_panel<float> : scale_panel<double>;
  const auto cycles = static_cast<double>(packed_.sum * std::ssize(table));
  const auto pack_tile = [&](Tiles& tiles, int64_t line, int64_t k) {
    for (int64_t block = 0; block < parts_ * parts_; ++block) {
      const Range own = lines.in(block / parts_, line, tile_lines_);
      tiles.load(block, data, own, depth.in(block % parts_, k, tile_depth_));
      for (int64_t i = 0; i < round_up(own.size(), max_pack_lanes); i += width)
        scale(tiles.panel(block, i), tiles.panel_elements(), width,
              norms.data() + std::min(own.begin + i, lines_), own.size() - i);
    }
    for (int64_t i = 0; i < std::min(tile_lines_, packed_.lines - line); i += width) {
      byte* result = sums + (line + i) / width * packed_.panel + k * step;
      for (const std::vector<SumTerm>& terms : table) {
        summer_.run({.result = result,
                     .source = tiles.panel(0, i),
                     .line_stride = tiles.stride(),
                     .terms = terms.data(),
                     .count = static_cast<int>(terms.size()),
                     .bytes = round_up(std::min(tile_depth_, packed_.depth - k) * step, 64),
                     .bypasses_cache = true});
        result += packed_.sum;
      }
    }
  };
  share_work(runs_along_lines ? along : across, cycles, Tiles::bytes_for(*this),
             [&](Carver& carver, TaskQueue& queue) {
               Tiles tiles(*this, carver);
               while (const auto task = queue.next()) {
                 for (int64_t i = 0; i < (runs_along_lines ? across : along); ++i)
                   pack_tile(tiles, (runs_along_lines ? i : *task) * tile_lines_,
                             (runs_along_lines ? *task : i) * tile_depth_);
               }
               std::atomic_thread_fence(
                   std::memory_order_seq_cst);  // for the stores that bypassed the cache
             });
}

}  // namespace meshmul::cpu
