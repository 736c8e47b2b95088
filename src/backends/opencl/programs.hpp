// Puts a program's text together, compiles it, and keeps the binary on disk.
#pragma once

#include "backends/opencl/properties.hpp"

namespace meshmul::opencl {

enum class Source : std::uint8_t { map_floats, map_any, dot, tiled, wmma };

/// A whole program, whose kernel is named "run". `definitions` are its further macros.
std::string text_of(const Properties& device, Source source, DType sum_type,
                    const gpu::Parameters& definitions);

/// The kernel lasts as long as the program. A failed build throws Error, with the compiler's log.
cl_kernel build_kernel(const Properties& device, cl_context context, const std::string& text);

}  // namespace meshmul::opencl
