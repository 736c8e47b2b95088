#include "io/csv.hpp"

#include <algorithm>

namespace meshmul {
namespace {

std::string trimmed(std::string_view text) {
  for (bool changed = true; changed;) {
    changed = false;
    for (const std::string_view space : {" ", "\t", "\xc2\xa0", "\xe2\x80\x8b", "\x1a"}) {
      for (; text.starts_with(space); changed = true) text.remove_prefix(space.size());
      for (; text.ends_with(space); changed = true) text.remove_suffix(space.size());
    }
  }
  return std::string(text);
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::string text;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(bytes[big_endian ? i : i + 1]) << 8 |
                          static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
    const auto tail = [](unsigned bits) { return static_cast<char>(0x80 | (bits & 0x3f)); };
    if (unit < 0x80) {
      text += static_cast<char>(unit);
    } else if (unit < 0x800) {
      text += {static_cast<char>(0xc0 | unit >> 6), tail(unit)};
    } else {
      text += {static_cast<char>(0xe0 | unit >> 12), tail(unit >> 6), tail(unit)};
    }
  }
  return text;
}

}  // namespace

std::string as_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return from_utf16(bytes.substr(2), bytes[0] == '\xfe');
  return std::string(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
}

std::vector<CsvRow> parse_csv(std::string_view text, char separator) {
  std::vector<CsvRow> rows;
  int line = 1;
  CsvRow row = {line, {}};
  std::string cell;
  bool is_blank = true;
  bool in_quotes = false;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    const char letter = at < text.size() ? text[at] : '\n';
    const char next = at + 1 < text.size() ? text[at + 1] : '\0';
    if (letter == '\r' && next == '\n') continue;
    const bool ends_line = letter == '\n' || letter == '\r';
    if (ends_line) ++line;
    if (letter == '"' && in_quotes && next == '"') {
      cell += text[at++];
    } else if (letter == '"' && (in_quotes || is_blank)) {
      in_quotes = !in_quotes;
    } else if ((in_quotes && at < text.size()) || (letter != separator && !ends_line)) {
      cell += letter;
      is_blank = is_blank && (letter == ' ' || letter == '\t');
    } else {
      row.cells.push_back(trimmed(cell));
      cell.clear();
      is_blank = true;
      if (!ends_line) continue;
      if (std::any_of(row.cells.begin(), row.cells.end(),
                      [](const std::string& one) { return !one.empty(); }))
        rows.push_back(std::move(row));
      row = {line, {}};
    }
  }
  return rows;
}

std::string from_csv_text(const std::string& cell) {
  return cell.starts_with('\'') && cell.find_first_of("=+-@\t\r") == 1 ? cell.substr(1) : cell;
}

std::string csv_text(std::string_view text) {
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return text.find_first_of(",;\"\r\n") == std::string_view::npos ? cell : '"' + cell + '"';
}

}  // namespace meshmul
