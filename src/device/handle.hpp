// What the public Device points to.
#pragma once

#include "device/device.hpp"
#include "meshmul/device.hpp"

namespace meshmul {

/// Lives for the whole program.
struct DeviceState {
  int id;
  std::shared_ptr<backend::Device> backend;
  /// Null for a *private* device, which no other process knows. Each process has the same values on
  /// its own private devices.
  backend::Network* network = nullptr;
  int process = 0;
  backend::Collectives* direct_route = nullptr;  ///< to the platform's devices in other processes

  Device handle() { return Device(this); }
  static DeviceState& of(const Device& device) { return *device.state_; }
};

inline backend::Device& backend_of(const Device& device) {
  return *DeviceState::of(device).backend;
}

/// Whether this process holds it.
bool is_addressable(const Device& device);

/// Prints as "cpu:0".
std::ostream& operator<<(std::ostream& out, const Device& device);

}  // namespace meshmul
