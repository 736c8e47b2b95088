#include "base/warnings.hpp"

#include <atomic>
#include <cstdio>

#include "meshmul/error.hpp"

namespace meshmul {
namespace {

std::atomic<WarningHandler> handler = nullptr;

}  // namespace

WarningHandler set_warning_handler(WarningHandler replacement) {
  return handler.exchange(replacement);
}

void warn(const std::string& message) {
  if (const WarningHandler current = handler) return current(message.c_str());
  std::fprintf(stderr, "meshmul: warning: %s\n", message.c_str());
}

}  // namespace meshmul
