#include "cli/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace meshmul::cli {

void print_table(const std::vector<Cells>& rows, std::size_t left_columns) {
  std::vector<std::size_t> widths;
  for (const Cells& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Cells& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += i < left_columns ? fmt::format("{:<{}}  ", row[i], widths[i])
                               : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string significant(double value, int digits) {
  const int whole_digits = std::isnormal(value)
                               ? static_cast<int>(std::floor(std::log10(std::fabs(value)))) + 1
                               : digits;
  return fmt::format("{:.{}f}", value, std::max(digits - whole_digits, 0));
}

}  // namespace meshmul::cli
