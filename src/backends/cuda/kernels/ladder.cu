// FP32 products in five lessons; warptiling.cu is the sixth. Each removes the limit that held the
// one before, and each is right for any shape, since a panel reads as zero beyond its edges.
#include "backends/cuda/kernels/panel.cuh"

namespace meshmul::cuda {

/// Lesson 1: one thread for each element.
///
/// A warp takes 32 adjacent columns, so that it reads one value of A and, if B is row-major, one
/// cache line of B. But every multiply-add still costs two loads from global memory.
CUDA_KERNEL(sgemm_naive, Product, naive_block.threads, 1) {
  const Tile tile =
      find_tile(&parameters.given, block_index(), naive_block.rows, naive_block.columns);
  const Panel a = panel_of(parameters, array_a, tile);
  const Panel b = panel_of(parameters, array_b, tile);
  const int row = thread_index() / naive_block.columns;
  const int column = thread_index() % naive_block.columns;

  float sum = 0;
  for (long k = 0; k < a.depth; ++k) sum = fma(a.at(row, k), b.at(column, k), sum);
  store_one(parameters, tile, row, column, sum);
}

/// The block's threads copy `depth` of a panel to shared memory, adjacent threads taking adjacent
/// addresses. The spare column keeps a copy along the depth out of one bank.
template <int threads, int depth, int pitch>
DEVICE void copy_to_shared(float (&to)[depth][pitch], const Panel& panel, long first_k) {
  constexpr int lines = pitch - 1;
  UNROLLED for (int pass = 0; pass < lines * depth / threads; ++pass) {
    const int i = pass * threads + thread_index();
    const int line = panel.depth_stride == 1 ? i / depth : i % lines;
    const int k = panel.depth_stride == 1 ? i % depth : i / lines;
    to[k][line] = panel.at(line, first_k + k);
  }
}

/// Lesson 2: share the loads.
///
/// A block copies a 16x16 piece of each operand into shared memory, where 16 threads use each
/// value. Global loads fall 16-fold, and the two shared loads of each multiply-add become the
/// limit.
CUDA_KERNEL(sgemm_smem_tiling, Product, smem_block.threads, 1) {
  constexpr int side = smem_block.rows;
  SHARED float a_piece[side][side + 1];
  SHARED float b_piece[side][side + 1];
  const Tile tile = find_tile(&parameters.given, block_index(), side, side);
  const Panel a = panel_of(parameters, array_a, tile);
  const Panel b = panel_of(parameters, array_b, tile);
  const int row = thread_index() / side;
  const int column = thread_index() % side;

  float sum = 0;
  for (long first_k = 0; first_k < a.depth; first_k += side) {
    copy_to_shared<smem_block.threads>(a_piece, a, first_k);
    copy_to_shared<smem_block.threads>(b_piece, b, first_k);
    sync_block();  // the pieces are whole
    UNROLLED for (int k = 0; k < side; ++k)
      sum = fma(a_piece[k][row], b_piece[k][column], sum);
    sync_block();  // nobody reads them any more
  }
  store_one(parameters, tile, row, column, sum);
}

/// Lesson 3: several sums in each thread.
///
/// A thread keeps eight rows of one column in registers, so a value of B serves eight
/// multiply-adds: nine shared loads for eight, where there were sixteen.
CUDA_KERNEL(sgemm_blocktiling_1d, Product, tiling_1d_block.threads, 1) {
  constexpr int side = tiling_1d_block.rows;
  SHARED float a_piece[step_depth][side + 1];
  SHARED float b_piece[step_depth][side + 1];
  const Tile tile = find_tile(&parameters.given, block_index(), side, side);
  const Panel a = panel_of(parameters, array_a, tile);
  const Panel b = panel_of(parameters, array_b, tile);
  const int row = thread_index() / side * 8;
  const int column = thread_index() % side;

  float sums[8] = {};
  for (long first_k = 0; first_k < a.depth; first_k += step_depth) {
    copy_to_shared<tiling_1d_block.threads>(a_piece, a, first_k);
    copy_to_shared<tiling_1d_block.threads>(b_piece, b, first_k);
    sync_block();
    UNROLLED for (int k = 0; k < step_depth; ++k) {
      const float b_value = b_piece[k][column];
      UNROLLED for (int i = 0; i < 8; ++i)
        sums[i] = fma(a_piece[k][row + i], b_value, sums[i]);
    }
    sync_block();
  }
  float moved[8];  // to memory, so that the store's loop can stay rolled
  UNROLLED for (int i = 0; i < 8; ++i)
    moved[i] = sums[i];
  ROLLED for (int i = 0; i < 8; ++i)
    store_one(parameters, tile, row + i, column, moved[i]);
}

/// Lesson 4: a square of sums in each thread.
///
/// Eight values of A and eight of B make 64 multiply-adds, so arithmetic at last outnumbers loads.
/// What is left is the count of instructions that move four bytes at a time.
CUDA_KERNEL(sgemm_blocktiling_2d, Product, sgemm_block.threads, 1) {
  constexpr int side = sgemm_block.rows;
  SHARED float a_piece[step_depth][side + 1];
  SHARED float b_piece[step_depth][side + 1];
  const Tile tile = find_tile(&parameters.given, block_index(), side, side);
  const Panel a = panel_of(parameters, array_a, tile);
  const Panel b = panel_of(parameters, array_b, tile);
  const int row = thread_index() / 16 * 8;
  const int column = thread_index() % 16 * 8;

  float sums[16][4] = {};
  for (long first_k = 0; first_k < a.depth; first_k += step_depth) {
    copy_to_shared<sgemm_block.threads>(a_piece, a, first_k);
    copy_to_shared<sgemm_block.threads>(b_piece, b, first_k);
    sync_block();
    UNROLLED for (int k = 0; k < step_depth; ++k) {
      Fragment a_values;
      Fragment b_values;
      UNROLLED for (int i = 0; i < 8; ++i) {
        a_values.halves[i / 4].at[i % 4] = a_piece[k][row + i];
        b_values.halves[i / 4].at[i % 4] = b_piece[k][column + i];
      }
      add_outer_product(sums, a_values, b_values);
    }
    sync_block();
  }
  store_runs(parameters, tile, sums,
             [&](int run) { return Spot{row + run / 2, column + run % 2 * 4}; });
}

/// Lesson 5: sixteen bytes at a time.
///
/// Global loads, shared loads and the stores all move four floats. A thread's square is now four
/// quarters, 64 apart, so that adjacent threads read adjacent vectors and share no bank. The block
/// still stands idle while it waits for each step's loads.
CUDA_KERNEL(sgemm_blocktiling_2d_vec4, Product, sgemm_block.threads, 2) {
  SHARED Step a_step;
  SHARED Step b_step;
  const Tile tile =
      find_tile(&parameters.given, block_index(), sgemm_block.rows, sgemm_block.columns);
  Carrier a(panel_of(parameters, array_a, tile), parameters.given.is_along_depth[array_a] != 0);
  Carrier b(panel_of(parameters, array_b, tile), parameters.given.is_along_depth[array_b] != 0);
  const int row = thread_index() / 16 * 4;
  const int column = thread_index() % 16 * 4;

  float sums[16][4] = {};
  for (int left = static_cast<int>(tile.end_k - tile.first_k); left > 0; left -= step_depth) {
    a.fetch(left);
    b.fetch(left);
    a.deliver(a_step);
    b.deliver(b_step);
    sync_block();
    UNROLLED for (int k = 0; k < step_depth; ++k) {
      Fragment a_values;
      Fragment b_values;
      a_values.load(a_step, k, row, 64);
      b_values.load(b_step, k, column, 64);
      add_outer_product(sums, a_values, b_values);
    }
    sync_block();
  }
  store_runs(parameters, tile, sums, [&](int run) {
    return Spot{row + run / 8 * 64 + run / 2 % 4, column + run % 2 * 64};
  });
}

}  // namespace meshmul::cuda
