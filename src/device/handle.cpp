#include "device/handle.hpp"

#include <ostream>

#include "device/collectives.hpp"

namespace meshmul {

int Device::id() const { return state_->id; }
std::string Device::platform() const { return state_->backend->describe().platform; }
std::string Device::device_kind() const { return state_->backend->describe().kind; }

bool Device::uses_host_cores() const { return state_->backend->traits().uses_host_cores; }

int Device::process_index() const { return state_->process; }

bool is_addressable(const Device& device) {
  const DeviceState& state = DeviceState::of(device);
  return state.network == nullptr || state.process == state.network->rank();
}

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << device.platform() << ':' << device.id();
}

}  // namespace meshmul
