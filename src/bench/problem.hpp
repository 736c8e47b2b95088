// A benchmark problem in the engine's terms.
#pragma once

#include "contraction/steps.hpp"
#include "meshmul/bench.hpp"

namespace meshmul::bench {

struct Geometry {
  Strided lhs, rhs, out;
  Contraction contraction;
};

/// Throws ValueError for sizes or an einsum that make no single contraction.
Geometry geometry_of(const Problem& problem);

}  // namespace meshmul::bench
