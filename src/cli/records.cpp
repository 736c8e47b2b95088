#include "cli/records.hpp"

#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/shapes.hpp"
#include "io/csv.hpp"
#include "io/files.hpp"
#include "meshmul/error.hpp"

namespace meshmul::cli {
namespace {

constexpr int newest_format = 1;

/// One row's cells, by their simplified names.
class Fields {
 public:
  void set(std::string_view name, std::string value) {
    cells_[simplified(name)] = std::move(value);
  }

  std::string text(const char* name, const char* otherwise = "") const {
    const auto found = cells_.find(simplified(name));
    return found != cells_.end() && !found->second.empty() ? found->second : otherwise;
  }

  /// Zero if absent. A spreadsheet may have written a decimal comma.
  double number(const char* name) const {
    std::string digits = text(name, "0");
    if (digits.find('.') != std::string::npos) std::erase(digits, ',');
    std::replace(digits.begin(), digits.end(), ',', '.');
    double value = -1;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr !=
            digits.data() + digits.size() ||
        !std::isfinite(value) || value < 0) {
      throw ValueError(concat(name, " must be a number, not ", in_quotes(text(name))));
    }
    return value;
  }

  void check_version() const {
    if (number("format_version") > newest_format)
      throw ValueError(concat("its format version is ", text("format_version"),
                              ", and this meshmul reads up to ", newest_format));
  }

  Record record() const {
    check_version();
    bench::Problem problem = {.m = parse_count(text("M"), "M"),
                              .n = parse_count(text("N"), "N"),
                              .k = parse_count(text("K"), "K"),
                              .batch = parse_count(text("batch", "1"), "batch"),
                              .trans_a = parse_flag(text("trans_a"), "trans_a"),
                              .trans_b = parse_flag(text("trans_b"), "trans_b"),
                              .dtype = parse_dtype(text("dtype", "f32")),
                              .precision = parse_precision(text("precision", "default")),
                              .spec = text("einsum")};
    if (!text("result_dtype").empty()) problem.result_dtype = parse_dtype(text("result_dtype"));
    if (text("kernel_name").empty()) throw ValueError("a row has no kernel_name");
    const double seconds = number("elapsed_time_ms") / 1e3;
    if (seconds == 0 && text("failure").empty())
      throw ValueError("a row has neither elapsed_time_ms nor a failure");
    return {text("kernel_name"),
            text("kind"),
            problem,
            text("failure").empty() ? std::optional(seconds) : std::nullopt,
            number("spread"),
            number("peak_tflops") * 1e12,
            number("memory_gb_per_s") * 1e9};
  }

 private:
  std::map<std::string, std::string> cells_;
};

ResultFile parse_json(const std::string& text) {
  using nlohmann::json;
  const auto fields_of = [](const json& object) {
    Fields fields;
    for (const auto& item : object.items()) {
      if (item.value().is_string()) fields.set(item.key(), item.value().get<std::string>());
      if (item.value().is_number() || item.value().is_boolean())
        fields.set(item.key(), item.value().dump());
    }
    return fields;
  };
  const json document = json::parse(text);
  fields_of(document).check_version();
  ResultFile file = {
      document.contains("machine") ? fields_of(document.at("machine")).text("cpu") : "", {}};
  for (const json& row : document.at("rows")) file.records.push_back(fields_of(row).record());
  return file;
}

ResultFile parse_table(const std::string& text) {
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<CsvRow> rows = parse_csv(text, separator);
    const auto header = std::find_if(rows.begin(), rows.end(), [](const CsvRow& row) {
      return std::any_of(row.cells.begin(), row.cells.end(),
                         [](const std::string& cell) { return simplified(cell) == "kernelname"; });
    });
    if (header == rows.end()) continue;
    ResultFile file;
    for (auto row = header + 1; row != rows.end(); ++row) {
      if (row->cells == header->cells) continue;
      Fields fields;
      for (size_t i = 0; i < std::min(row->cells.size(), header->cells.size()); ++i)
        fields.set(header->cells[i], from_csv_text(row->cells[i]));
      try {
        file.records.push_back(fields.record());
      } catch (const Error& error) {
        throw ValueError(concat("line ", row->line, ": ", error.what()));
      }
    }
    return file;
  }
  throw ValueError("it is not a result file: no row is a header with kernel_name");
}

}  // namespace

ResultFile read_results(const std::string& path) {
  const std::string bytes = read_text(path, 256 << 20);
  try {
    const std::string text = as_utf8(bytes);
    const size_t start = text.find_first_not_of(" \t\r\n");
    ResultFile file =
        start != std::string::npos && text[start] == '{' ? parse_json(text) : parse_table(text);
    if (file.records.empty()) throw ValueError("it holds no results");
    return file;
  } catch (const std::exception& error) {
    throw ValueError(concat(path, ": ", error.what()));
  }
}

std::vector<Record> records_of(const bench::Report& report) {
  std::vector<Record> records;
  for (const bench::Row& row : report.rows) {
    const bench::Peak* peak = report.peak_for(row.problem.dtype);
    records.push_back({row.name, row.kind, row.problem,
                       row.failure ? std::nullopt : std::optional(row.seconds().value),
                       row.spread(), peak != nullptr ? peak->flops_per_second : 0});
  }
  return records;
}

}  // namespace meshmul::cli
