// Lesson 6, and the production FP32 kernel: tiles for warps, and a pipeline.
//
// A warp takes 32 by 64 of the block's tile, so its shared loads touch only 4 vectors of A and 8 of
// B, which the hardware broadcasts. And nothing waits: while one step is multiplied, the next is on
// its way from global memory to the other half of shared memory; while one k is multiplied, the
// next is on its way to the other half of the registers. That leaves one barrier for each step.
//
// A result with too few tiles to fill the GPU is cut into slices of K, which `find_tile` hands out.
#include "backends/cuda/kernels/panel.cuh"

namespace meshmul::cuda {

inline constexpr int row_gap = 16, column_gap = 32;

/// The first of a thread's four quarters. Lanes zigzag in pairs of rows, so that each half of a
/// warp's load has few distinct addresses.
DEVICE Spot first_spot(uint thread) {
  const uint warp = thread / 32;
  const uint lane = thread % 32;
  return {static_cast<int>(warp / 2 * 32 + (lane / 16 * 2 + lane % 2) * 4),
          static_cast<int>(warp % 2 * 64 + lane / 2 % 8 * 4)};
}

template <bool a_along_depth, bool b_along_depth>
DEVICE void multiply_by_warps(const Product& product) {
  SHARED Step a_steps[2];
  SHARED Step b_steps[2];
  const Tile tile = find_tile(&product.given, block_index(), sgemm_block.rows, sgemm_block.columns);
  Carrier a(panel_of(product, array_a, tile), a_along_depth);
  Carrier b(panel_of(product, array_b, tile), b_along_depth);
  const Spot own = first_spot(thread_index());

  int left = static_cast<int>(tile.end_k - tile.first_k);
  a.fetch(left);
  b.fetch(left);
  a.deliver(a_steps[0]);
  b.deliver(b_steps[0]);
  sync_block();
  Fragment a_values[2];
  Fragment b_values[2];
  a_values[0].load(a_steps[0], 0, own.row, row_gap);
  b_values[0].load(b_steps[0], 0, own.column, column_gap);

  float sums[16][4] = {};
  int stage = 0;
  const auto multiply_step = [&] {
    UNROLLED for (int k = 0; k < step_depth; ++k) {
      if (k == step_depth - 1) {
        stage ^= 1;
        a.deliver(a_steps[stage]);
        b.deliver(b_steps[stage]);
        sync_block();
      }
      a_values[(k + 1) % 2].load(a_steps[stage], (k + 1) % step_depth, own.row, row_gap);
      b_values[(k + 1) % 2].load(b_steps[stage], (k + 1) % step_depth, own.column, column_gap);
      add_outer_product(sums, a_values[k % 2], b_values[k % 2]);
    }
  };
  // Most steps need no thought of the edges.
  const int edge = a.has_every_line() && b.has_every_line() ? 2 * step_depth : left + 1;
  ROLLED for (; left >= edge; left -= step_depth) {
    a.fetch_whole();
    b.fetch_whole();
    multiply_step();
  }
  ROLLED for (; left > 0; left -= step_depth) {
    a.fetch(left - step_depth);  // zeros, after the last step
    b.fetch(left - step_depth);
    multiply_step();
  }
  // Finding its place again costs a thread less than the registers that would keep it.
  const Spot corner = first_spot(opaque(thread_index()));
  store_runs(
      product,
      find_tile(&product.given, opaque(block_index()), sgemm_block.rows, sgemm_block.columns), sums,
      [&](int run) {
        return Spot{corner.row + run / 8 * row_gap + run / 2 % 4,
                    corner.column + run % 2 * column_gap};
      });
}

// The suffix says which way A and B are contiguous: along k, or along their lines.
CUDA_KERNEL(sgemm_warptiling_kk, Product, sgemm_block.threads, 2) {
  multiply_by_warps<true, true>(parameters);
}
CUDA_KERNEL(sgemm_warptiling_kl, Product, sgemm_block.threads, 2) {
  multiply_by_warps<true, false>(parameters);
}
CUDA_KERNEL(sgemm_warptiling_lk, Product, sgemm_block.threads, 2) {
  multiply_by_warps<false, true>(parameters);
}
CUDA_KERNEL(sgemm_warptiling_ll, Product, sgemm_block.threads, 2) {
  multiply_by_warps<false, false>(parameters);
}

}  // namespace meshmul::cuda
