// Builds the text of messages.
#pragma once

#include <iomanip>
#include <sstream>
#include <string>

#include "meshmul/dims.hpp"
#include "meshmul/dtype.hpp"

namespace meshmul {

inline std::ostream& operator<<(std::ostream& out, DType type) { return out << name(type); }

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (std::size_t i = 0; i < dims.size(); ++i) out << (i > 0 ? "," : "") << dims[i];
  return out << ']';
}

/// Everything that streams, joined.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// A count, without an exponent.
inline std::string whole(double count) { return concat(std::fixed, std::setprecision(0), count); }
inline std::string rounded(double value) { return concat(std::fixed, std::setprecision(2), value); }

/// A user's text, safe to show: in quotes, cut if long, with unprintable bytes escaped.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 120;
  constexpr std::string_view digits = "0123456789abcdef";
  std::string shown = "'";
  for (const char letter : text.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= ' ' && code <= '~') {
      shown += letter;
    } else {
      shown += {'\\', 'x', digits[code / 16], digits[code % 16]};
    }
  }
  return shown + (text.size() > longest ? "...'" : "'");
}

}  // namespace meshmul
