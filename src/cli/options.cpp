#include "cli/options.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "cli/progress.hpp"
#include "cli/shapes.hpp"
#include "io/files.hpp"
#include "meshmul/distributed.hpp"
#include "meshmul/error.hpp"

namespace meshmul::cli {

CLI::Validator positive() {
  return {[](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value > 0 && std::isfinite(value) ? ""
                                                     : "it must be a positive number, not " + text;
          },
          ""};
}

void ProblemOptions::add_to(CLI::App& command, std::vector<std::string> default_sizes) {
  default_sizes_ = std::move(default_sizes);
  command
      .add_option("--sizes", sizes_,
                  fmt::format("Each N or MxNxK (default: those of {} that fit the budget)",
                              fmt::join(default_sizes_, " ")))
      ->delimiter(',');
  command.add_option("--shapes", shapes_file_, "A CSV file of shapes or einsums");
  command.add_option("--dtype", dtypes_, "The operands' types (default: f32)")->delimiter(',');
  command.add_option("--result-dtype", result_dtype_,
                     "The result's type (default: the accumulator's)");
  command.add_option("--precision", precision_,
                     "default, high, highest, fast, reproducible, tf32 or emulated");
  command.add_option("--batch", defaults_.batch, "Products in each call")->check(positive());
  command.add_flag("--trans-a", defaults_.trans_a, "Store A as K by M");
  command.add_flag("--trans-b", defaults_.trans_b, "Store B as N by K");
}

std::vector<bench::Problem> ProblemOptions::problems(int copies) const {
  const std::string table = shapes_file_.empty() ? "" : read_text(shapes_file_, 4 << 20);
  std::vector<bench::Problem> problems;
  for (const std::string& dtype : dtypes_) {
    bench::Problem defaults = defaults_;
    defaults.dtype = parse_dtype(dtype);
    defaults.precision = parse_precision(precision_);
    if (!result_dtype_.empty()) defaults.result_dtype = parse_dtype(result_dtype_);
    try {
      if (!shapes_file_.empty())
        std::ranges::move(parse_shapes(table, defaults), std::back_inserter(problems));
    } catch (const Error& error) {
      throw ValueError(fmt::format("{}: {}", shapes_file_, error.what()));
    }
    for (const std::string& size : are_defaults() ? default_sizes_ : sizes_)
      problems.push_back(parse_size(size, defaults));
  }
  for (bench::Problem& problem : problems) {
    problem.device = chosen_devices()[0];
    if (!are_defaults() && copies > 0) bench::check_fits(problem, copies);
  }
  return problems;
}

void ReportOptions::add_to(CLI::App& command) {
  command
      .add_option_function<double>(
          "--peak-tflops", [this](double value) { peak_tflops_ = value; },
          "The peak, in place of the measured one")
      ->check(positive());
  command.add_flag("--save-output", saves_,
                   "Save the results, by default to artifacts/benchmarks/results.csv");
  command.add_option("-o,--output-path", path_,
                     "Save the results here: as JSON if it ends in .json, else as CSV");
}

std::optional<double> ReportOptions::peak() const {
  return peak_tflops_ ? std::optional(*peak_tflops_ * 1e12) : std::nullopt;
}

std::optional<std::string> ReportOptions::path() const {
  if (!path_.empty()) return path_;
  return saves_ ? std::optional<std::string>("artifacts/benchmarks/results.csv") : std::nullopt;
}

void ReportOptions::check() const {
  if (path() && distributed::process_index() == 0) prepare_to_write(*path());
}

void ReportOptions::finish(const bench::Report& report) const {
  if (path() && !report.rows.empty()) {
    report.save(*path());
    fmt::print("Saved to {}\n", *path());
  }
  if (!report.all_right()) throw Exit{exit_wrong_result};
  if (Progress::interrupted()) throw Exit{exit_interrupted};
}

}  // namespace meshmul::cli
