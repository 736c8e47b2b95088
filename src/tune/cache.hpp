// Tuned configs on disk.
#pragma once

#include <optional>

#include "device/device.hpp"

namespace meshmul::tune {

/// Nothing, if the entry is absent, damaged, or of a later format.
std::optional<backend::Config> load(const backend::Device& device, const Contraction& contraction);

/// With no config, removes the entry. Throws ValueError if it cannot be written.
void store(const backend::Device& device, const Contraction& contraction,
           const std::optional<backend::Config>& config);

/// Changes with every `store` in this process, for the keys of whatever holds prepared kernels.
int64_t generation();

/// The operation's tuned kernel if it has one that still applies, else the device's best guess.
std::unique_ptr<backend::Kernel> prepare(backend::Device& device, const DeviceOperation& operation);

}  // namespace meshmul::tune
