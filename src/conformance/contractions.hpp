// Contractions to check: plain matrix products, and random ones in any layout.
#pragma once

#include <array>

#include "contraction/contraction.hpp"
#include "measure/random.hpp"

namespace meshmul::conformance {

struct Types {
  DType a, b, c;
};

/// Combinations of types that between them reach every kernel, packer and converter.
std::span<const Types> type_combinations();

/// Dense arrays, row-major unless their bit in `transposes` is set: 1 for A, 2 for B, 4 for C.
Contraction matrix_product(Types types, int64_t m, int64_t n, int64_t k, int transposes = 0,
                           int64_t batch = 1);

/// Up to three indices in each group, in arrays that may be permuted, padded, reversed, broadcast
/// or tiled, with about `work` multiply-adds at most.
Contraction random_contraction(Types types, int64_t work, measure::Random& random);

/// Factors that suit the result's type, and are often 1 and 0.
Scaling random_scaling(DType result, measure::Random& random);

}  // namespace meshmul::conformance
