#include "cli/shapes.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <regex>

#include "base/text.hpp"
#include "io/csv.hpp"
#include "meshmul/error.hpp"

namespace meshmul::cli {
namespace {

using bench::Problem;
using std::int64_t;

constexpr size_t max_cell_bytes = 1000;

Problem parse_einsum(const std::string& spec, const std::string& sizes) {
  static const std::regex assignment("([A-Za-z]) *[=:] *([^ ,;]*)");
  std::map<char, int64_t> extents;
  for (std::sregex_iterator it(sizes.begin(), sizes.end(), assignment), end; it != end; ++it) {
    extents[it->str(1)[0]] = parse_count(it->str(2), "the size of " + it->str(1));
  }
  std::vector<Dims> shapes(1);
  for (const char letter : spec.substr(0, spec.find("->"))) {
    if (letter == ',') {
      shapes.emplace_back();
    } else if (extents.contains(letter)) {
      shapes.back().push_back(extents[letter]);
    } else if (letter != ' ') {
      throw ValueError(concat("sizes has no entry for the index ", in_quotes({&letter, 1}), " of ",
                              in_quotes(spec)));
    }
  }
  if (shapes.size() != 2) throw ValueError(concat(in_quotes(spec), " needs two operands"));
  return Problem::einsum(spec, shapes[0], shapes[1]);
}

class HeaderRow {
 public:
  explicit HeaderRow(const CsvRow& row) {
    for (size_t i = 0; i < row.cells.size(); ++i) columns_.emplace(simplified(row.cells[i]), i);
  }

  bool has_sizes() const {
    return columns_.contains("m") && columns_.contains("n") && columns_.contains("k");
  }
  bool has_einsums() const { return columns_.contains("einsum") && columns_.contains("sizes"); }

  Problem read(const CsvRow& row, const Problem& defaults) const {
    const auto cell = [&](const char* name) {
      if (columns_.count(name) > 1)
        throw ValueError(concat("the header has two columns named ", name));
      const auto found = columns_.find(name);
      std::string text = found != columns_.end() && found->second < row.cells.size()
                             ? row.cells[found->second]
                             : "";
      if (text.size() > max_cell_bytes)
        throw ValueError(concat(name, " is longer than ", max_cell_bytes, " characters"));
      return text;
    };
    Problem problem = defaults;
    if (has_einsums() && (!has_sizes() || !cell("einsum").empty())) {
      problem = parse_einsum(cell("einsum"), cell("sizes"));
      problem.dtype = defaults.dtype;
      problem.result_dtype = defaults.result_dtype;
      problem.precision = defaults.precision;
      return problem;
    }
    problem.m = parse_count(cell("m"), "m");
    problem.n = parse_count(cell("n"), "n");
    problem.k = parse_count(cell("k"), "k");
    if (!cell("batch").empty()) problem.batch = parse_count(cell("batch"), "batch");
    if (!cell("transa").empty()) problem.trans_a = parse_flag(cell("transa"), "trans_a");
    if (!cell("transb").empty()) problem.trans_b = parse_flag(cell("transb"), "trans_b");
    return problem;
  }

 private:
  std::multimap<std::string, size_t> columns_;
};

}  // namespace

std::string simplified(std::string_view text) {
  std::string simple;
  for (const unsigned char letter : text) {
    if (std::isalnum(letter) != 0) simple += static_cast<char>(std::tolower(letter));
  }
  return simple;
}

int64_t parse_count(const std::string& text, std::string_view what) {
  static const std::regex grouped(
      "\\+?([1-9][0-9]{0,2}((,|\\.| |'|\xc2\xa0|\xe2\x80\xaf)[0-9]{3})+|[0-9]+)([.,]00?)?");
  std::smatch match;
  std::string digits;
  if (text.size() < 40 && std::regex_match(text, match, grouped)) digits = simplified(match.str(1));
  int64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (value < 1)
    throw ValueError(concat(what, " must be a whole number from 1 to 2^63, not ", in_quotes(text)));
  return value;
}

bool parse_flag(const std::string& text, std::string_view what) {
  const std::string word = simplified(text);
  const auto is_among = [&](std::initializer_list<std::string_view> words) {
    return std::find(words.begin(), words.end(), word) != words.end();
  };
  if (text == "1.0" || text == "1,0" || is_among({"1", "t", "true", "y", "yes"})) return true;
  if (text.empty() || is_among({"0", "00", "n", "f", "false", "no"})) return false;
  throw ValueError(
      concat(what, " must be 0 or 1, N or T, or false or true, not ", in_quotes(text)));
}

Problem parse_size(std::string_view text, const Problem& defaults) {
  std::vector<int64_t> sides;
  for (size_t first = 0; first <= text.size();) {
    const size_t cross = std::min(text.find_first_of("xX", first), text.size());
    sides.push_back(parse_count(std::string(text.substr(first, cross - first)),
                                concat("each side of the size ", in_quotes(text))));
    first = cross + 1;
  }
  if (sides.size() != 1 && sides.size() != 3)
    throw ValueError(concat("a size is N or MxNxK, not ", in_quotes(text)));
  Problem problem = defaults;
  problem.m = sides.front();
  problem.n = sides[sides.size() / 2];
  problem.k = sides.back();
  return problem;
}

std::vector<Problem> parse_shapes(std::string_view text, const Problem& defaults) {
  const std::string decoded = as_utf8(text);
  // The separator is the one under which some row is a header; rows above that are titles.
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<CsvRow> rows = parse_csv(decoded, separator);
    const auto first = std::find_if(rows.begin(), rows.end(), [](const CsvRow& row) {
      return HeaderRow(row).has_sizes() || HeaderRow(row).has_einsums();
    });
    if (first == rows.end()) continue;
    const HeaderRow header(*first);
    std::vector<Problem> problems;
    for (auto row = first + 1; row != rows.end(); ++row) {
      // A comment, unlike a spreadsheet's error such as #N/A, has no capital after its mark.
      const std::string& start = row->cells[0];
      const bool is_comment =
          start.starts_with('#') && std::isupper(static_cast<unsigned char>(start[1])) == 0;
      if (row->cells == first->cells || is_comment) continue;
      try {
        problems.push_back(header.read(*row, defaults));
      } catch (const Error& error) {
        throw ValueError(concat("line ", row->line, ": ", error.what()));
      }
    }
    if (problems.empty())
      throw ValueError(concat("no shapes follow the header on line ", first->line));
    return problems;
  }
  throw ValueError("no row is a header with the columns m, n and k, or einsum and sizes");
}

}  // namespace meshmul::cli
