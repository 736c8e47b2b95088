// The outer-product kernel: words of A, broadcast, times vectors of B's columns.
#pragma once

#include "backends/cpu/kernels/simd.hpp"

extern "C" long X[8];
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

/// The `Main` tile does nearly all of a large product, and has extra loops for constant strides.
template <class Op, int Rows, int Vectors, bool Partial, bool Main>
class Tile {
  using S = typename Op::Sums;
  using Vec = typename S::Vec;
  static constexpr int b_vector_bytes = S::lanes * Op::b_word;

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

  template <int J = 0>
  MESHMUL_INLINE static void load_columns(Vec (&columns)[Vectors], const byte* b, typename S::Mask mask, int last_lanes) {
    const byte* from = b + J * b_vector_bytes;
    columns[J] = in_register<Rows * Vectors + J>(is_partial(J) ? Op::load_b(from, mask, last_lanes) : Op::load_b(from));
    if constexpr (J + 1 < Vectors) load_columns<J + 1>(columns, b, mask, last_lanes);
  }

  template <int I = 0, int J = 0>
  MESHMUL_INLINE static void add_products(Vec (&sums)[Rows][Vectors], const byte* const* a, int64_t a_at, const Vec (&columns)[Vectors], Vec word) {
    if constexpr (J == 0) word = in_register<(Rows + 1) * Vectors>(S::splat(read<typename S::Scalar>(a[I] + a_at)));
    sums[I][J] = in_register<I * Vectors + J>(Op::multiply_add(word, columns[J], sums[I][J]));
    if constexpr (J + 1 < Vectors) {
      add_products<I, J + 1>(sums, a, a_at, columns, word);
    } else if constexpr (I + 1 < Rows) {
      add_products<I + 1, 0>(sums, a, a_at, columns, word);
    }
  }

  MESHMUL_INLINE static void step(Vec (&sums)[Rows][Vectors], const byte* const* a, int64_t a_at, const byte* b, typename S::Mask mask, int last_lanes) {
    Vec columns[Vectors];
    load_columns(columns, b, mask, last_lanes);
    add_products(sums, a, a_at, columns, Vec{});
  }

  /// Where a tile has got to along K.
  struct Cursor {
    int64_t a_at;  // one index serves every row
    const byte* b;
    int64_t left;
    const byte* const* lines;
    const byte* const* lines_end;
  };

  /// Takes `Count` steps at a time. A constant stride, where it is not 0, saves an addition in each.
  template <int Count, int AStep, int BStep>
  MESHMUL_INLINE static void steps(Vec (&sums)[Rows][Vectors], const BlockArgs& args, const byte* const* a, Cursor& at, int last_lanes) {
    const typename S::Mask mask = S::first(last_lanes);
    // Enough lines to fetch a block of B while two strips of rows use the one before it.
    constexpr int burst = lesser(max_prefetch_burst, (Vectors * S::bytes * Count / 2 + line_bytes - 1) / line_bytes);
    const int64_t a_step = args.a_step;
    const int64_t b_step = args.b_step;
    for (; at.left >= Count; at.left -= Count) {
      if (Count > 1 && at.lines < at.lines_end) {
        MESHMUL_UNROLL
        for (int i = 0; i < burst; ++i) __builtin_prefetch(at.lines[i], 0, 2);
        at.lines += burst;
      }
      MESHMUL_UNROLL
      for (int k = 0; k < Count; ++k) {
        step(sums, a, at.a_at + k * AStep, at.b + k * BStep, mask, last_lanes);
        // Left alone, the compiler keeps a pointer for each row and step, and runs out of registers.
        if (AStep == 0) conceal(at.a_at += a_step);
        if (BStep == 0) conceal(at.b += b_step);
      }
      conceal(at.a_at += Count * AStep);
      conceal(at.b += Count * BStep);
    }
  }

  MESHMUL_INLINE static void accumulate(Vec (&sums)[Rows][Vectors], const BlockArgs& args, Sweep& sweep, const byte* const* a, int64_t a_at, const byte* b) {
    const int last_lanes = sweep.last_lanes;
    Cursor at = {a_at, b, args.depth, sweep.lines, sweep.lines + lesser(sweep.lines_per_tile, sweep.lines_end - sweep.lines)};
    constexpr int packed_step = Vectors * b_vector_bytes;
    if (!Main || args.a_step != Op::word) {
      steps<4, 0, 0>(sums, args, a, at, last_lanes);
    } else if (args.b_step == packed_step) {
      steps<8, Op::word, packed_step>(sums, args, a, at, last_lanes);
    } else {
      steps<4, Op::word, 0>(sums, args, a, at, last_lanes);
    }
    sweep.lines = at.lines;
    steps<1, 0, 0>(sums, args, a, at, last_lanes);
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
    constexpr bool partial = V != 0;
    constexpr bool main = R == Rows && !partial;
    by_shape[R - 1][V] = Tile<Op, R, (partial ? V : Vectors), partial, main>::run;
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
