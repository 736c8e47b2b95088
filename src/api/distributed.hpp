#pragma once

#include "distributed/mpi_network.hpp"

namespace meshmul::distributed {

/// Null before `initialize`.
MpiNetwork* network();

/// Every rank's devices of the platform; or none, if it is not shared.
std::vector<Device> shared_devices(std::string_view platform);

}  // namespace meshmul::distributed
