// Any file of shapes either gives problems or a typed error.
#include <meshmul/meshmul.hpp>

#include "cli/shapes.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    for (const auto& problem : meshmul::cli::parse_shapes(std::string(data, data + size), {}))
      problem.label();
  } catch (const meshmul::Error&) {
    return 0;
  }
  return 0;
}
