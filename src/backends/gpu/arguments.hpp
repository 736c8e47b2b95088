// The kernels' argument struct, for the host.
#pragma once

namespace meshmul::gpu {
#include "backends/gpu/kernels/arguments.h"
}  // namespace meshmul::gpu
