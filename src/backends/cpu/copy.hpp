// Copies an array into another order or type.
#pragma once

#include <memory>

#include "backends/cpu/table.hpp"
#include "device/device.hpp"

namespace meshmul::cpu {

std::unique_ptr<backend::Kernel> prepare_copy(const KernelSets& sets, const Map& map);

}  // namespace meshmul::cpu
