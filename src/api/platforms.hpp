#pragma once

#include "runtime/state.hpp"

namespace meshmul {

/// The device that works on host memory. Made on first use.
DeviceState& host_device();

}  // namespace meshmul
