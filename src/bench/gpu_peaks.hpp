#pragma once

#include <optional>
#include <string_view>

#include "meshmul/dtype.hpp"

namespace meshmul::bench {

/// The maker's dense peak for one GPU, in flop/s, by the name that its driver gives. Nothing for a
/// device or a type that the table lacks.
std::optional<double> tabled_peak(std::string_view device_kind, DType type);

}  // namespace meshmul::bench
