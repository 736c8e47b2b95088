// What the public Device points to.
#pragma once

#include "device/device.hpp"
#include "meshmul/device.hpp"

namespace meshmul {

/// Lives for the whole program.
struct DeviceState {
  int id;
  std::shared_ptr<backend::Device> backend;

  Device handle() { return Device(this); }
  static DeviceState& of(const Device& device) { return *device.state_; }
};

inline backend::Device& backend_of(const Device& device) {
  return *DeviceState::of(device).backend;
}

/// Prints as "cpu:0".
std::ostream& operator<<(std::ostream& out, const Device& device);

}  // namespace meshmul
