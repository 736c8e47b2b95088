// How a thread's sums reach C.
#pragma once

#include "backends/cuda/kernels/dialect.cuh"

namespace meshmul::cuda {

/// Where a run of four columns starts, from the corner of its block's tile.
struct Spot {
  int row, column;
};

struct alignas(8) PackedRun {
  uint first, second;
};

template <int type>
DEVICE void store_plainly(const Product& product, long offset, const float (&run)[4]) {
  const float alpha = as_float(static_cast<uint>(product.given.alpha[0]));
  char* const c = product.given.arrays[array_c];
  if constexpr (type == type_f32) {
    *reinterpret_cast<f32::Run*>(c + 4 * offset) = {
        {alpha * run[0], alpha * run[1], alpha * run[2], alpha * run[3]}};
  } else {
    *reinterpret_cast<PackedRun*>(c + 2 * offset) = {
        pack_pair<type == type_bf16>(alpha * run[0], alpha * run[1]),
        pack_pair<type == type_bf16>(alpha * run[2], alpha * run[3])};
  }
}

template <int type>
DEVICE void store_plainly(const Product& product, long offset, const uint (&run)[4]) {
  struct alignas(16) Words {
    uint at[4];
  };
  const auto alpha = static_cast<uint>(product.given.alpha[0]);
  *reinterpret_cast<Words*>(product.given.arrays[array_c] + 4 * offset) = {
      {alpha * run[0], alpha * run[1], alpha * run[2], alpha * run[3]}};
}

DEVICE void finish(const Product& product, long batch, long row, long column,
                   const float (&run)[4]) {
  f32::finish_clipped(&product.given, batch, row, column, {{run[0], run[1], run[2], run[3]}});
}

DEVICE void finish(const Product& product, long batch, long row, long column,
                   const uint (&run)[4]) {
  i32::finish_clipped(&product.given, batch, row, column, {{run[0], run[1], run[2], run[3]}});
}

template <int type, class Sum, int count, class Locate>
DEVICE void store_all_plainly(const Product& product, const Tile& tile, const Sum (&runs)[count][4],
                              Locate spot_of) {
  const long corner = tile.result_batch * product.c.batch + tile.row * product.c.line + tile.column;
  const int rows = static_cast<int>(smaller(product.given.rows - tile.row, 1024));
  const int columns = static_cast<int>(smaller(product.given.columns - tile.column, 1024));
  UNROLLED for (int i = 0; i < count; ++i) {
    const Spot spot = spot_of(i);
    if (spot.row < rows && spot.column < columns)
      store_plainly<type>(product, corner + spot.row * product.c.line + spot.column, runs[i]);
  }
}

/// Scales, fuses the epilogue, converts and scatters. The runs first move to local memory, so that
/// this long code is needed only once.
template <class Sum, int count, class Locate>
DEVICE void finish_all(const Product& product, const Tile& tile, const Sum (&runs)[count][4],
                       Locate spot_of) {
  alignas(16) Sum moved[count][4];
  UNROLLED for (int i = 0; i < 4 * count; ++i)
    moved[i / 4][i % 4] = runs[i / 4][i % 4];
  ROLLED for (int i = 0; i < count; ++i)
    finish(product, tile.result_batch, tile.row + spot_of(i).row, tile.column + spot_of(i).column,
           moved[i]);
}

/// Stores run i at `spot_of(i)`, if that is within C. Results of the sums' own type, and of
/// `narrow_type`, can go straight from the registers.
template <int narrow_type = type_f32, class Sum, int count, class Locate>
DEVICE void store_runs(const Product& product, const Tile& tile, const Sum (&runs)[count][4],
                       Locate spot_of) {
  if (product.stores_plainly && (product.c_type == type_f32 || product.c_type == type_i32)) {
    store_all_plainly<type_f32>(product, tile, runs, spot_of);
  } else if (narrow_type != type_f32 && product.stores_plainly && product.c_type == narrow_type) {
    store_all_plainly<narrow_type>(product, tile, runs, spot_of);
  } else {
    finish_all(product, tile, runs, spot_of);
  }
}

/// Stores one sum, if it is within C.
DEVICE void store_one(const Product& product, const Tile& tile, int row, int column, float sum) {
  const Place place = {tile.result_batch, tile.row + row, tile.column + column, 1};
  if (place.row >= product.given.rows || place.column >= product.given.columns) return;
  if (product.stores_plainly && product.c_type == type_f32) {
    reinterpret_cast<float*>(
        product.given.arrays[array_c])[place.batch * product.c.batch + place.row * product.c.line +
                                       place.column] =
        as_float(static_cast<uint>(product.given.alpha[0])) * sum;
  } else {
    f32::finish_run(&product.given, place, {{sum, 0, 0, 0}});
  }
}

}  // namespace meshmul::cuda
