// Builds the text of messages.
#pragma once

#include <sstream>
#include <string>

#include "meshmul/dims.hpp"
#include "meshmul/dtype.hpp"

namespace meshmul {

inline std::ostream& operator<<(std::ostream& out, DType type) { return out << name(type); }

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (std::size_t i = 0; i < dims.size(); ++i) out << (i > 0 ? "," : "") << dims[i];
  return out << ']';
}

/// Everything that streams, joined.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

}  // namespace meshmul
