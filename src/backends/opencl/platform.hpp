// All that the rest of the library sees of OpenCL.
#pragma once

#include <span>

#include "backends/gpu/method.hpp"

namespace meshmul::opencl {

/// The GPUs of every driver; or if there are none, their CPU devices. Throws ValueError, saying
/// what to install, if there are none at all.
std::vector<std::shared_ptr<backend::Device>> open_devices();

/// The kernel table, in order of preference.
std::span<const gpu::Method> methods();

}  // namespace meshmul::opencl
