#pragma once

#include "device/handle.hpp"
#include "meshmul/sharding.hpp"

namespace meshmul {

/// The CPU device on which host memory is read in place.
Device host_device();
const Sharding& host_sharding();

}  // namespace meshmul
