// Any .npy file either gives an array that can be read in full, or a typed error.
#include <meshmul/meshmul.hpp>
#include <sstream>

#include "cli/npy.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // Most inputs become the header and the data of a file whose first ten bytes are right.
  std::string file(data, data + size);
  if (size > 0 && data[0] == '{') {
    const std::size_t length = std::min(file.find('}'), size - 1) + 1;
    file = std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(length) +
           static_cast<char>(length >> 8) + file;
  }
  std::istringstream input(file);
  try {
    const meshmul::cli::NpyArray array = meshmul::cli::read_npy(input);
    meshmul::device_put(array.view);
  } catch (const meshmul::Error&) {
    return 0;
  }
  return 0;
}
