// Turns an expression into the steps that the kernels interpret.
#pragma once

#include "backends/gpu/problem.hpp"

namespace meshmul::gpu {

struct Steps {
  std::vector<int64_t> words;
  int slots = 0;
};

/// `own_type` is the type in which input 0 arrives.
Steps steps_of(const Expression& expression, DType own_type);

/// Whether the problem's epilogue, and the store into C, can work on floats alone.
bool suits_floats(const Problem& problem);

}  // namespace meshmul::gpu
