#include "device/device.hpp"

#include <ostream>

namespace meshmul::backend {

std::ostream& operator<<(std::ostream& out, const Config& config) {
  out << config.kernel;
  for (const auto& [name, value] : config.parameters) out << ' ' << name << '=' << value;
  return out;
}

std::ostream& operator<<(std::ostream& out, const Description& description) {
  return out << description.platform << "; " << description.kind << "; " << description.kernels;
}

}  // namespace meshmul::backend
