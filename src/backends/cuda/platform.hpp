// All that the rest of the library sees of CUDA.
#pragma once

#include <span>

#include "backends/gpu/method.hpp"

namespace meshmul::cuda {

/// The GPUs of sm_80 and later. None of them has a context until it is used. Throws ValueError,
/// saying why, if there are none.
std::vector<std::shared_ptr<backend::Device>> open_devices();

/// The kernel table, in order of preference.
std::span<const gpu::Method> methods();

}  // namespace meshmul::cuda
