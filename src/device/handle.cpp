#include "device/handle.hpp"

#include <ostream>

namespace meshmul {

int Device::id() const { return state_->id; }
std::string Device::platform() const { return state_->backend->describe().platform; }
std::string Device::device_kind() const { return state_->backend->describe().kind; }

bool Device::uses_host_cores() const { return state_->backend->traits().uses_host_cores; }

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << device.platform() << ':' << device.id();
}

}  // namespace meshmul
