// The problems that a user lists: on the command line, or in a CSV file.
#pragma once

#include <string_view>
#include <vector>

#include "meshmul/bench.hpp"

namespace meshmul::cli {

/// Lower-case letters and digits alone, so that "Trans A" is "trans_a".
std::string simplified(std::string_view text);

/// A positive number, also as a spreadsheet shows one: "4,096", "4.096", "4 096" or "4096.00".
std::int64_t parse_count(const std::string& text, std::string_view what);
bool parse_flag(const std::string& text, std::string_view what);

/// Reads "N" or "MxNxK". Everything else comes from `defaults`.
bench::Problem parse_size(std::string_view text, const bench::Problem& defaults);

/// Reads a table whose header has m, n and k (and perhaps batch, trans_a and trans_b), or einsum
/// and sizes. Throws a ValueError that gives the line.
std::vector<bench::Problem> parse_shapes(std::string_view text, const bench::Problem& defaults);

}  // namespace meshmul::cli
