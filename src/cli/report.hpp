// Prints the outcome of races.
#pragma once

#include <optional>
#include <vector>

#include "meshmul/bench.hpp"

namespace meshmul::cli {

/// The rows of one race.
using Race = std::vector<bench::Row>;

/// Tables of times, of rates with their share of `peak` (in flop/s), and of ratios; then failures.
/// Returns whether there were none.
bool print_report(const std::vector<Race>& races, std::optional<double> peak);

}  // namespace meshmul::cli
