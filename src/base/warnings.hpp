#pragma once

#include <string>

namespace meshmul {

/// Passes the message to the warning handler, which may throw.
void warn(const std::string& message);

}  // namespace meshmul
