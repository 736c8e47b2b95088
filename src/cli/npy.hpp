// NumPy's .npy files of plain numbers: format versions 1 to 3, either order, either byte order.
#pragma once

#include <filesystem>
#include <istream>
#include <memory>

#include "meshmul/view.hpp"

namespace meshmul::cli {

struct NpyArray {
  std::shared_ptr<void> memory;
  ConstView view;
};

/// Throws ValueError or TypeError with the cause. Allocates only for data that is really there.
NpyArray read_npy(std::istream& input);

/// The same, with the file's name in any error.
NpyArray read_npy(const std::filesystem::path& path);

/// `values` is dense and row-major. A failure leaves an existing file as it was.
void write_npy(const std::filesystem::path& path, const ConstView& values);

}  // namespace meshmul::cli
