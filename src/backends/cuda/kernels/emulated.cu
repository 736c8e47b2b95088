// FP32 on tensor cores: what comes before and after the product of the pieces.
//
// Each row of A and column of B is scaled by a power of two, so that its largest value lies in
// [2^14, 2^15), and each value is cut into a high and a low f16 piece. Those keep 22 bits, except
// in values below 1/4, which are then off by up to 2^-25. K such errors against values of up to
// 2^15 are within FP32's own bound for any sum of at least 2^16. A smaller sum from such a line,
// and any sum from a line with an infinity, is computed again in plain FP32.
#include "backends/cuda/kernels/store.cuh"

namespace meshmul::cuda {

inline constexpr int split_depth = 4 * piece_run;
inline constexpr int lines_in_warp = split_lines / (split_threads / 32);
inline constexpr uint infinity_bits = 0x7f800000;

/// Calls `visit(which, k, value)` for each value of this warp's lines, adjacent lanes taking
/// adjacent k. They pass through shared memory, so that the loads are adjacent in either layout.
template <class Visit>
DEVICE void visit_lines(const Split& split, long batch, long first_line, Visit visit) {
  SHARED float values[split_lines][split_depth + 1];
  for (long first_k = 0; first_k < split.padded_depth; first_k += split_depth) {
    UNROLLED for (int pass = 0; pass < split_lines * split_depth / split_threads; ++pass) {
      const int i = pass * split_threads + thread_index();
      const int line = split.strides.depth == 1 ? i / split_depth : i % split_lines;
      const int k = split.strides.depth == 1 ? i % split_depth : i / split_lines;
      values[line][k] =
          first_line + line < split.lines && first_k + k < split.depth
              ? split
                    .values[batch * split.strides.batch + (first_line + line) * split.strides.line +
                            (first_k + k) * split.strides.depth]
              : 0;
    }
    sync_block();
    UNROLLED for (int which = 0; which < lines_in_warp; ++which) {
      for (int k = thread_index() % 32; k < split_depth && first_k + k < split.padded_depth;
           k += 32)
        visit(which, first_k + k, values[thread_index() / 32 * lines_in_warp + which][k]);
    }
    sync_block();
  }
}

CUDA_KERNEL(emulated_split, Split, split_threads, 2) {
  const Split& split = parameters;
  const long first = static_cast<long>(block_index()) * split_lines;  // over all batches
  const long own = first + thread_index() / 32 * lines_in_warp;
  const int lane = thread_index() % 32;

  // The bits of magnitudes are ordered as the magnitudes are, with NaN above infinity.
  uint largest[lines_in_warp] = {};
  visit_lines(split, first / split.padded_lines, first % split.padded_lines,
              [&](int which, long /*k*/, float value) {
                const uint bits = as_uint(fabs(value));
                largest[which] = bits > largest[which] ? bits : largest[which];
              });
  int exponents[lines_in_warp];
  UNROLLED for (int which = 0; which < lines_in_warp; ++which) {
    UNROLLED for (int distance = 16; distance > 0; distance /= 2) {
      const uint other = shuffle(largest[which], lane ^ distance);
      largest[which] = other > largest[which] ? other : largest[which];
    }
    exponents[which] = largest[which] == 0 || largest[which] >= infinity_bits
                           ? 0
                           : ilogb(as_float(largest[which])) - 14;
  }

  bool loses_bits[lines_in_warp] = {};
  visit_lines(split, first / split.padded_lines, first % split.padded_lines,
              [&](int which, long k, float value) {
                const float scaled =
                    largest[which] >= infinity_bits ? 0 : ldexp(value, -exponents[which]);
                const ushort high = to_f16(scaled);
                ushort* const pieces =
                    split.pieces + 2 * ((own + which) * split.padded_depth + k - lane) + lane;
                pieces[0] = high;
                pieces[piece_run] = to_f16(scaled - from_f16(high));
                loses_bits[which] = loses_bits[which] || (value != 0 && fabs(scaled) < 0.25F);
              });
  UNROLLED for (int which = 0; which < lines_in_warp; ++which) {
    const int flags = (ballot(loses_bits[which]) != 0 ? line_lost_bits : 0) |
                      (largest[which] == infinity_bits ? line_has_infinity : 0) |
                      (largest[which] > infinity_bits ? line_has_nan : 0);
    if (lane == 0) split.scales[own + which] = {exponents[which], flags};
  }
}

/// One element in plain FP32, by a whole warp.
DEVICE float multiply_plainly(const Product& product, long batch, long row, long column) {
  const int lane = thread_index() % 32;
  const float* a = reinterpret_cast<const float*>(product.given.arrays[array_a]) +
                   batch * product.a.batch + row * product.a.line;
  const float* b = reinterpret_cast<const float*>(product.given.arrays[array_b]) +
                   batch * product.b.batch + column * product.b.line;
  float sum = 0;
  for (long k = lane; k < product.given.depth; k += 32)
    sum = fma(a[k * product.a.depth], b[k * product.b.depth], sum);
  UNROLLED for (int distance = 16; distance > 0; distance /= 2)
    sum += shuffle(sum, lane ^ distance);
  return sum;
}

/// Undoes the scaling. A warp takes 128 columns of one row.
CUDA_KERNEL(emulated_finish, EmulatedFinish, general_threads, 2) {
  const Product& product = parameters.product;
  const Tile tile = find_tile(&product.given, block_index(), general_threads / 32, 32 * run_length);
  const int lane = thread_index() % 32;
  const long row = tile.row + thread_index() / 32;
  const long column = tile.column + lane * run_length;
  if (row >= product.given.rows) return;

  float sums[1][run_length] = {};
  uint doubts = 0;
  if (column < product.given.columns) {
    const LineScale row_scale = parameters.row_scales[tile.batch * parameters.padded_rows + row];
    const f32::Run run = *reinterpret_cast<const f32::Run*>(
        parameters.sums + (tile.batch * product.given.rows + row) * parameters.padded_columns +
        column);
    UNROLLED for (int i = 0; i < run_length; ++i) {
      const LineScale column_scale =
          parameters.column_scales[tile.batch * parameters.padded_columns + column + i];
      const int flags = row_scale.flags | column_scale.flags;
      const bool is_doubtful = (flags & line_has_infinity) != 0 ||
                               (flags == line_lost_bits && fabs(run.at[i]) < 0x1p16F);
      sums[0][i] = (flags & line_has_nan) != 0
                       ? as_float(~0U)
                       : ldexp(run.at[i], row_scale.exponent + column_scale.exponent);
      if (is_doubtful && column + i < product.given.columns) doubts |= 1U << i;
    }
  }
  ROLLED for (uint doubters = ballot(doubts != 0); doubters != 0; doubters = ballot(doubts != 0)) {
    const int doubter = lowest_set_bit(doubters);
    const int which = lowest_set_bit(shuffle(doubts, doubter));
    const float sum =
        multiply_plainly(product, tile.batch, row, tile.column + doubter * run_length + which);
    UNROLLED for (int i = 0; i < run_length; ++i)
      sums[0][i] = lane == doubter && i == which ? sum : sums[0][i];
    if (lane == doubter) doubts &= doubts - 1;
  }
  store_runs(product, tile, sums,
             [&](int /*run*/) { return Spot{thread_index() / 32, lane * run_length}; });
}

}  // namespace meshmul::cuda
