// The dot-product kernel, for few rows against a B whose columns are contiguous along K.
#pragma once

#include "backends/cpu/kernels/simd.hpp"

namespace meshmul::cpu {
namespace {

template <class Op, int Rows, int Columns>
class DotTile {
  using S = typename Op::Sums;
  using Vec = typename S::Vec;
  using Scalar = typename S::Scalar;

 public:
  /// Computes the tile at (row, column) of one block, with as many rows as are left.
  static void run(const BlockArgs& args, int64_t block, int64_t row, int64_t column) {
    if constexpr (Rows > 1) {
      if (args.rows - row < Rows)
        return DotTile<Op, Rows - 1, Columns>::run(args, block, row, column);
    }
    if constexpr (Columns > 1) {
      if (args.columns - column < Columns) {
        for (; column < args.columns; ++column) DotTile<Op, Rows, 1>::run(args, block, row, column);
        return;
      }
    }
    const byte* a[Rows];
    const byte* b[Columns];
    Vec sums[Rows][Columns];
    MESHMUL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      a[i] = args.a + block * args.a_next +
             (args.a_rows != nullptr ? args.a_rows[row + i] : (row + i) * args.a_row);
      MESHMUL_UNROLL
      for (int j = 0; j < Columns; ++j) sums[i][j] = Vec{};
    }
    MESHMUL_UNROLL
    for (int j = 0; j < Columns; ++j)
      b[j] = args.b + block * args.b_next + (column + j) * args.b_panel;

    int64_t k = 0;
    for (const int64_t end = args.depth - S::lanes; k <= end; k += S::lanes)
      step<false>(sums, a, b, k, S::lanes);
    if (k < args.depth) step<true>(sums, a, b, k, static_cast<int>(args.depth - k));

    MESHMUL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      byte* c = args.c + block * args.c_next +
                (args.c_rows != nullptr ? args.c_rows[row + i] : (row + i) * args.c_row);
      MESHMUL_UNROLL
      for (int j = 0; j < Columns; ++j) {
        byte* to =
            c + (args.c_columns != nullptr ? args.c_columns[column + j] : (column + j) * Op::word);
        const Scalar value = S::scalar(args.alpha) * S::sum(sums[i][j]);
        write(to, args.beta != 0 ? value + S::scalar(args.beta) * read<Scalar>(to) : value);
      }
    }
  }

 private:
  template <bool Partial>
  MESHMUL_INLINE static void step(Vec (&sums)[Rows][Columns], const byte* const* a,
                                  const byte* const* b, int64_t k, int count) {
    Vec rows[Rows];
    add_products<Partial>(sums, rows, a, b, k, S::first(count), count, Vec{});
  }

  template <bool Partial, int I = 0, int J = 0>
  MESHMUL_INLINE static void add_products(Vec (&sums)[Rows][Columns], Vec (&rows)[Rows],
                                          const byte* const* a, const byte* const* b, int64_t k,
                                          typename S::Mask mask, int count, Vec column) {
    if constexpr (J == 0) {
      const byte* from = a[I] + k * Op::word;
      rows[I] = in_register<Rows * Columns + 1 + I>(Partial ? S::load_masked(from, mask)
                                                            : read<Vec>(from));
    }
    if constexpr (I == 0) {
      const byte* from = b[J] + k * Op::b_word;
      column =
          in_register<Rows * Columns>(Partial ? Op::load_b(from, mask, count) : Op::load_b(from));
    }
    sums[I][J] = in_register<I * Columns + J>(Op::multiply_add(rows[I], column, sums[I][J]));
    if constexpr (I + 1 < Rows) {
      add_products<Partial, I + 1, J>(sums, rows, a, b, k, mask, count, column);
    } else if constexpr (J + 1 < Columns) {
      add_products<Partial, 0, J + 1>(sums, rows, a, b, k, mask, count, column);
    }
  }
};

// Columns outermost, so that B, the large operand, is read from memory once.
template <class Op, int Rows, int Columns>
void multiply_dot(const BlockArgs& args) {
  for (int64_t block = 0; block < args.count; ++block) {
    for (int64_t column = 0; column < args.columns; column += Columns) {
      for (int64_t row = 0; row < args.rows; row += Rows) {
        DotTile<Op, Rows, Columns>::run(args, block, row, column);
      }
    }
  }
}

/// The table entry for a tile of `Rows` by `Columns` dot products.
template <class Op, int Rows, int Columns>
consteval KernelInfo dot_kernel(const char* name) {
  return {.name = name,
          .form = Form::dot,
          .a_type = Op::a_type,
          .b_type = Op::b_type,
          .c_type = Op::c_type,
          .rows = Rows,
          .columns = Columns,
          .lanes = Op::Sums::lanes,
          .panel = 1,
          .interleave = 1,
          .instructions = Op::instructions,
          .run = multiply_dot<Op, Rows, Columns>,
          .spin = nullptr};
}

}  // namespace
}  // namespace meshmul::cpu
