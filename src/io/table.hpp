#pragma once

#include <string>
#include <vector>

namespace meshmul {

using Cells = std::vector<std::string>;

/// Aligned columns: the first `left_columns` flush left, the others flush right.
std::string format_table(const std::vector<Cells>& rows, std::size_t left_columns = 1);

/// At least `digits` significant digits, with no exponent.
std::string significant(double value, int digits = 3);

}  // namespace meshmul
