// The outer-product kernel: covers a block with register tiles, one strip of rows at a time.
#pragma once

#include "backends/cpu/kernels/tile.hpp"

namespace meshmul::cpu {
namespace {

template <class Op, int Rows, int Vectors>
class Outer {
  using S = typename Op::Sums;
  using SweepArgs = Sweep<typename S::Scalar>;
  using TileFunction = void (*)(const BlockArgs&, SweepArgs&);
  static constexpr int width = Vectors * S::lanes;
  static constexpr bool can_copy = Op::interleave == 1 && Op::b_word == Op::word;

 public:
  static void run(const BlockArgs& args) {
    const int64_t whole = args.columns / width;
    const int rest = static_cast<int>(args.columns % width);
    const int rest_vectors = (rest + S::lanes - 1) / S::lanes;
    const int last_lanes = rest - (rest_vectors - 1) * S::lanes;
    const int64_t* const columns =
        args.c_columns != nullptr ? args.c_columns : tables.dense_columns;
    SweepArgs sweep = {.row = 0,
                       .count = args.count,
                       .a = args.a,
                       .b = args.b,
                       .c = args.c,
                       .columns = columns,
                       .start = args.start,
                       .copy = args.copy,
                       .a_next = args.a_next,
                       .b_next = args.b_next,
                       .c_next = args.c_next,
                       .columns_next = 0,
                       .b_step = args.b_step,
                       .last_lanes = last_lanes,
                       .scales = args.alpha != 1,
                       .adds = args.beta != 0,
                       .alpha = S::scalar(args.alpha),
                       .beta = S::scalar(args.beta),
                       .has_hints = args.fetch_c || args.line_count > 0,
                       .lines = args.lines,
                       .lines_end = args.lines + args.line_count,
                       .lines_per_tile = args.line_count,
                       .a_bytes_per_tile = 0};
    if (args.rows <= Rows && args.columns <= width) {
      sweep.has_hints = args.line_count > 0;
      return tables.by_shape[args.rows - 1][rest_vectors](args, sweep);
    }

    sweep.a_next = 0;
    sweep.c_next = args.c_columns != nullptr ? 0 : width * Op::word;
    sweep.columns_next = args.c_columns != nullptr ? width : 0;
    if (args.line_count > 0) {
      sweep.lines_per_tile =
          args.line_count / ((args.rows + Rows - 1) / Rows * (whole + (rest > 0 ? 1 : 0))) + 1;
    }
    // With fewer tiles in a strip, A's rows are long streams, which the hardware fetches itself.
    const int64_t a_lines = args.depth * Op::word / line_bytes + 1;
    const int64_t a_bytes_per_tile =
        args.fetch_a && 4 * whole >= a_lines ? (a_lines + whole - 1) / whole * line_bytes : 0;
    sweep.has_hints = sweep.has_hints || a_bytes_per_tile > 0;

    for (int64_t block = 0; block < args.count; ++block) {
      const byte* const b = args.b + block * args.b_next;
      byte* const c = args.c + block * args.c_next;
      sweep.a = args.a + block * args.a_next;
      for (sweep.row = 0; sweep.row < args.rows;) {
        const bool copies = can_copy && args.copy != nullptr && args.rows > Rows;
        // The last two strips share their rows, since a thin tile waits on its own sums.
        const int64_t left = args.rows - sweep.row;
        const int64_t rows = left >= 2 * Rows || (copies && sweep.row == 0) ? Rows
                             : left > Rows                                  ? (left + 1) / 2
                                                                            : left;
        if (whole > 0) {
          const bool reads_copy = copies && sweep.row > 0;
          sweep.count = whole;
          sweep.b = reads_copy ? args.copy : b;
          sweep.b_next = reads_copy ? args.copy_panel : args.b_panel;
          sweep.b_step = reads_copy ? width * Op::word : args.b_step;
          sweep.c = c;
          sweep.columns = columns;
          sweep.start = args.start;
          sweep.a_bytes_per_tile = a_bytes_per_tile;

          (copies && !reads_copy ? tables.copying : tables.by_shape[rows - 1][0])(args, sweep);
        }
        if (rest > 0) {
          sweep.count = 1;
          sweep.b = b + whole * args.b_panel;
          sweep.b_step = args.b_step;
          sweep.c = c + whole * sweep.c_next;
          sweep.columns = columns + whole * sweep.columns_next;
          sweep.start = args.start != nullptr ? args.start + whole * width * Op::word : nullptr;
          sweep.a_bytes_per_tile = 0;
          tables.by_shape[rows - 1][rest_vectors](args, sweep);
        }
        sweep.row += rows;
      }
    }
  }

 private:
  struct Tables {
    /// By rows less one, then by the vectors of a partial tile, 0 being a whole one.
    TileFunction by_shape[Rows][Vectors + 1] = {};

    TileFunction copying = nullptr;
    int64_t dense_columns[width] = {};

    consteval Tables() {
      add_tiles<Rows, Vectors>();
      if constexpr (can_copy) copying = Tile<Op, Rows, Vectors, TileKind::copying>::run;
      for (int j = 0; j < width; ++j) dense_columns[j] = j * Op::word;
    }

    template <int R, int V>
    consteval void add_tiles() {
      if constexpr (V > 0) {
        by_shape[R - 1][V] = Tile<Op, R, V, TileKind::partial>::run;
        add_tiles<R, V - 1>();
      } else {
        by_shape[R - 1][0] =
            Tile<Op, R, Vectors, (R == Rows ? TileKind::main : TileKind::plain)>::run;
        if constexpr (R > 1) add_tiles<R - 1, Vectors>();
      }
    }
  };

  static const Tables tables;
};

template <class Op, int Rows, int Vectors>
constinit const typename Outer<Op, Rows, Vectors>::Tables Outer<Op, Rows, Vectors>::tables;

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
          .run = Outer<Op, Rows, Vectors>::run,
          .spin = spin<Op, Rows * Vectors>};
}

}  // namespace
}  // namespace meshmul::cpu
