// The outer-product kernel: words of A, broadcast, times vectors of B's columns.
#pragma once

#include "backends/cpu/kernels/simd.hpp"

namespace meshmul::cpu {
namespace {

inline constexpr int line_bytes = 64;

/// A run of equal tiles: across the columns of one strip of rows, or through a batch.
struct Sweep {
  const byte* a;
  const byte* b;
  byte* c;
  int64_t row, column, count;
  int64_t a_next, b_next, c_next, column_next;
  int last_lanes;  ///< columns in the last vector of a partial tile

  const byte* const* lines;  ///< what is left of BlockArgs::lines
  const byte* const* lines_end;
  int64_t lines_per_tile;
  int64_t a_bytes_per_tile;  ///< how much of each of the next strip's rows a tile fetches
};

template <class Op, int Rows, int Vectors, bool Partial>
class Tile {
  using S = typename Op::Sums;
  using Vec = typename S::Vec;
  static constexpr int unroll = 4;
  static constexpr int b_vector_bytes = S::lanes * Op::b_word;
  // Enough to fetch a block of B while two strips of rows use the one before it.
  static constexpr int burst =
      lesser(max_prefetch_burst, (Vectors * S::bytes * unroll / 2 + line_bytes - 1) / line_bytes);

 public:
  [[gnu::noinline]] static void run(const BlockArgs& args, Sweep& sweep) {
    const byte* a[Rows];
    byte* c[Rows];
    MESHMUL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const int64_t row = sweep.row + i;
      a[i] = sweep.a + (args.a_rows != nullptr ? args.a_rows[row] : row * args.a_row);
      c[i] = sweep.c + (args.c_rows != nullptr ? args.c_rows[row] : row * args.c_row);
    }
    for (int64_t tile = 0; tile < sweep.count; ++tile) {
      const int64_t column = sweep.column + tile * sweep.column_next;
      if (args.fetch_c) fetch_c(args, c, column);
      if (sweep.a_bytes_per_tile != 0) fetch_next_a(args, sweep, tile);
      Vec sums[Rows][Vectors];
      begin(sums, args, column, sweep.last_lanes);
      accumulate(sums, args, sweep, a, tile * sweep.a_next, sweep.b + tile * sweep.b_next);
      finish(sums, args, c, tile * sweep.c_next, column, sweep.last_lanes);
    }
  }

 private:
  static constexpr bool is_partial(int vector) { return Partial && vector == Vectors - 1; }

  MESHMUL_INLINE static int64_t column_offset(const BlockArgs& args, int64_t column) {
    return args.c_columns != nullptr ? args.c_columns[column] : column * Op::word;
  }

  MESHMUL_INLINE static void fetch_c(const BlockArgs& args, byte* const* c, int64_t column) {
    // A shallow tile ends before its lines could arrive, so it fetches for a later one.
    if (args.depth < 64) column += 2 * Vectors * S::lanes;
    if (column + Vectors * S::lanes > args.columns) return;
    MESHMUL_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      const int64_t offset =
          column_offset(args, column + j * S::lanes) + (j > 0 ? S::bytes - 1 : 0);
      MESHMUL_UNROLL
      for (int i = 0; i < Rows; ++i) __builtin_prefetch(c[i] + offset, 1);
    }
  }

  MESHMUL_INLINE static void fetch_next_a(const BlockArgs& args, const Sweep& sweep, int64_t tile) {
    const int64_t first = tile * sweep.a_bytes_per_tile;
    const int64_t last = lesser(first + sweep.a_bytes_per_tile, args.depth * Op::word + line_bytes);
    const int64_t end_row = lesser(sweep.row + 2 * Rows, args.rows);
    for (int64_t row = sweep.row + Rows; row < end_row; ++row) {
      const byte* a = sweep.a + (args.a_rows != nullptr ? args.a_rows[row] : row * args.a_row);
      for (int64_t at = first; at < last; at += line_bytes) __builtin_prefetch(a + at, 0, 2);
    }
  }

  MESHMUL_INLINE static void begin(Vec (&sums)[Rows][Vectors], const BlockArgs& args,
                                   int64_t column, int last_lanes) {
    MESHMUL_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      Vec start = {};
      if (Op::interleave == 4 && args.start != nullptr) {
        const byte* from = args.start + (column + j * S::lanes) * Op::word;
        start = is_partial(j) ? S::load_masked(from, S::first(last_lanes)) : read<Vec>(from);
      }
      MESHMUL_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][j] = start;
    }
  }

  MESHMUL_INLINE static void step(Vec (&sums)[Rows][Vectors], const byte* const* a, int64_t a_at,
                                  const byte* b, typename S::Mask mask, int last_lanes) {
    Vec columns[Vectors];
    MESHMUL_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      const byte* from = b + j * b_vector_bytes;
      columns[j] = is_partial(j) ? Op::load_b(from, mask, last_lanes) : Op::load_b(from);
    }
    MESHMUL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      Vec word = S::splat(read<typename S::Scalar>(a[i] + a_at));
      MESHMUL_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        Vec sum = Op::multiply_add(word, columns[j], sums[i][j]);
        pin(sum);
        sums[i][j] = sum;
      }
      pin(word);
    }
    MESHMUL_UNROLL
    for (int j = 0; j < Vectors; ++j) pin(columns[j]);
  }

  MESHMUL_INLINE static void accumulate(Vec (&sums)[Rows][Vectors], const BlockArgs& args,
                                        Sweep& sweep, const byte* const* a, int64_t a_at,
                                        const byte* b) {
    const int last_lanes = sweep.last_lanes;
    const typename S::Mask mask = S::first(last_lanes);
    const int64_t a_step = args.a_step;
    const int64_t b_step = args.b_step;
    int64_t left = args.depth;
    const byte* const* lines = sweep.lines;
    const byte* const* const lines_end =
        lines + lesser(sweep.lines_per_tile, sweep.lines_end - lines);
    for (; left >= unroll; left -= unroll) {
      if (lines < lines_end) {
        MESHMUL_UNROLL
        for (int i = 0; i < burst; ++i) __builtin_prefetch(lines[i], 0, 2);
        lines += burst;
      }
      MESHMUL_UNROLL
      for (int k = 0; k < unroll; ++k) {
        step(sums, a, a_at, b, mask, last_lanes);
        a_at += a_step;
        b += b_step;
        // One index serves every row; left alone, the compiler runs out of registers.
        conceal(a_at);
        conceal(b);
      }
    }
    sweep.lines = lines;
    for (; left > 0; --left, a_at += a_step, b += b_step) step(sums, a, a_at, b, mask, last_lanes);
  }

  MESHMUL_INLINE static void finish(Vec (&sums)[Rows][Vectors], const BlockArgs& args,
                                    byte* const* c, int64_t c_at, int64_t column, int last_lanes) {
    int64_t offsets[Vectors];
    MESHMUL_UNROLL
    for (int j = 0; j < Vectors; ++j)
      offsets[j] = c_at + column_offset(args, column + j * S::lanes);
    if (args.alpha != 1) {
      const Vec alpha = S::splat(S::scalar(args.alpha));
      MESHMUL_UNROLL
      for (int i = 0; i < Rows; ++i) {
        MESHMUL_UNROLL
        for (int j = 0; j < Vectors; ++j) sums[i][j] *= alpha;
      }
    }
    if (args.beta != 0) {
      const Vec beta = S::splat(S::scalar(args.beta));
      MESHMUL_UNROLL
      for (int i = 0; i < Rows; ++i) {
        MESHMUL_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          const byte* from = c[i] + offsets[j];
          const Vec old =
              is_partial(j) ? S::load_masked(from, S::first(last_lanes)) : read<Vec>(from);
          sums[i][j] = S::multiply_add(beta, old, sums[i][j]);
        }
      }
    }
    MESHMUL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      MESHMUL_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        if (is_partial(j)) {
          S::store_first(c[i] + offsets[j], sums[i][j], last_lanes);
        } else {
          write(c[i] + offsets[j], sums[i][j]);
        }
      }
    }
  }
};

using TileFunction = void (*)(const BlockArgs&, Sweep&);

/// Every tile of a kernel: by rows less one, then by the vectors of a partial tile, 0 being whole.
template <class Op, int Rows, int Vectors>
struct Tiles {
  TileFunction by_shape[Rows][Vectors + 1] = {};

  consteval Tiles() { fill<Rows, Vectors>(); }

  template <int R, int V>
  consteval void fill() {
    by_shape[R - 1][V] = Tile < Op, R, V == 0 ? Vectors : V, V != 0 > ::run;
    if constexpr (V > 0) {
      fill<R, V - 1>();
    } else if constexpr (R > 1) {
      fill<R - 1, Vectors>();
    }
  }
};

template <class Op, int Rows, int Vectors>
void multiply_outer(const BlockArgs& args) {
  static constexpr Tiles<Op, Rows, Vectors> tiles;
  constexpr int lanes = Op::Sums::lanes;
  constexpr int width = Vectors * lanes;
  const int64_t whole = args.columns / width;
  const int rest = static_cast<int>(args.columns % width);
  const int rest_vectors = (rest + lanes - 1) / lanes;

  Sweep sweep = {.a = args.a,
                 .b = args.b,
                 .c = args.c,
                 .row = 0,
                 .column = 0,
                 .count = args.count,
                 .a_next = args.a_next,
                 .b_next = args.b_next,
                 .c_next = args.c_next,
                 .column_next = 0,
                 .last_lanes = rest == 0 ? lanes : rest - (rest_vectors - 1) * lanes,
                 .lines = args.lines,
                 .lines_end = args.lines + args.line_count,
                 .lines_per_tile = args.line_count,
                 .a_bytes_per_tile = 0};
  if (args.rows <= Rows && args.columns <= width) {
    tiles.by_shape[args.rows - 1][rest_vectors](args, sweep);
    return;
  }

  sweep.a_next = sweep.c_next = 0;
  sweep.b_next = args.b_panel;
  sweep.column_next = width;
  if (args.line_count > 0) {
    const int64_t tile_count = (args.rows + Rows - 1) / Rows * (whole + (rest > 0 ? 1 : 0));
    sweep.lines_per_tile = args.line_count / tile_count + 1;
  }
  // With fewer tiles in a strip, A's rows are long streams, which the hardware fetches itself.
  const int64_t a_lines = args.depth * Op::word / line_bytes + 1;
  const int64_t a_bytes_per_tile =
      args.fetch_a && 4 * whole >= a_lines ? (a_lines + whole - 1) / whole * line_bytes : 0;

  for (int64_t block = 0; block < args.count; ++block) {
    const byte* b = args.b + block * args.b_next;
    sweep.a = args.a + block * args.a_next;
    sweep.c = args.c + block * args.c_next;
    for (sweep.row = 0; sweep.row < args.rows;) {
      // The last two strips share their rows, since a thin tile waits on its own sums.
      const int64_t left = args.rows - sweep.row;
      const int64_t rows = left >= 2 * Rows ? Rows : left > Rows ? (left + 1) / 2 : left;
      if (whole > 0) {
        sweep.b = b;
        sweep.column = 0;
        sweep.count = whole;
        sweep.a_bytes_per_tile = a_bytes_per_tile;
        tiles.by_shape[rows - 1][0](args, sweep);
      }
      if (rest > 0) {
        sweep.b = b + whole * args.b_panel;
        sweep.column = whole * width;
        sweep.count = 1;
        sweep.a_bytes_per_tile = 0;
        tiles.by_shape[rows - 1][rest_vectors](args, sweep);
      }
      sweep.row += rows;
    }
  }
}

/// The table entry for a tile of `Rows` by `Vectors` vectors.
template <class Op, int Rows, int Vectors>
consteval KernelInfo outer_kernel(const char* name) {
  constexpr int lanes = Op::Sums::lanes;
  return {.name = name,
          .form = Form::outer,
          .a_type = Op::a_type,
          .b_type = Op::b_type,
          .c_type = Op::c_type,
          .rows = Rows,
          .columns = Vectors * lanes,
          .lanes = lanes,
          .panel = Vectors * lanes,
          .interleave = Op::interleave,
          .instructions = Op::instructions,
          .run = multiply_outer<Op, Rows, Vectors>,
          .spin = spin<Op, Rows * Vectors>};
}

}  // namespace
}  // namespace meshmul::cpu
