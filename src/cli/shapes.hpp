// The problems that a user lists: on the command line, or in a CSV file.
#pragma once

#include <string_view>
#include <vector>

#include "meshmul/bench.hpp"

namespace meshmul::cli {

/// Reads "N" or "MxNxK". Everything else comes from `defaults`.
bench::Problem parse_size(std::string_view text, const bench::Problem& defaults);

/// Reads a table whose header has m, n and k (and perhaps batch, trans_a and trans_b), or einsum
/// and sizes. Throws a ValueError that gives the line.
std::vector<bench::Problem> parse_shapes(std::string_view text, const bench::Problem& defaults);

}  // namespace meshmul::cli
