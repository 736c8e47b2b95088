#pragma once

#include "device/handle.hpp"
#include "meshmul/sharding.hpp"

namespace meshmul {

/// The CPU device on which host memory is read in place.
Device host_device();
const Sharding& host_sharding();

/// What `devices` gives before any processes have joined.
std::vector<Device> private_devices(std::string_view platform = {});

/// Whether nothing has set the number of threads.
bool has_default_threads();

}  // namespace meshmul
