// Arithmetic on sizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace meshmul {

using std::int64_t;
using std::size_t;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The largest multiple that is at most `value`, but never less than one multiple.
constexpr int64_t round_down(int64_t value, int64_t multiple) {
  return value < multiple ? multiple : value / multiple * multiple;
}

/// The size of equal pieces, each a multiple and at most about `limit`, that cover `total`.
constexpr int64_t even_piece(int64_t total, int64_t limit, int64_t multiple) {
  return round_up(ceil_div(total, ceil_div(total, round_down(limit, multiple))), multiple);
}

}  // namespace meshmul
