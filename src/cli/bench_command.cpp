#include <fmt/format.h>

#include <algorithm>

#include "base/dtypes.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/files.hpp"
#include "cli/progress.hpp"
#include "cli/report.hpp"
#include "cli/rivals.hpp"
#include "cli/shapes.hpp"
#include "cli/table.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

struct BenchArguments {
  std::vector<std::string> sizes, kernels;
  std::string shapes_file, dtype = "f32";
  bench::Problem defaults;
  bench::Settings settings;
  RivalOptions rivals;
  bool skip_reference = false;
};

std::vector<bench::Problem> problems_of(const BenchArguments& arguments) {
  bench::Problem defaults = arguments.defaults;
  defaults.dtype = parse_dtype(arguments.dtype);
  std::vector<bench::Problem> problems;
  if (!arguments.shapes_file.empty()) {
    const std::string text = read_text(arguments.shapes_file, 4 << 20);
    try {
      problems = parse_shapes(text, defaults);
    } catch (const Error& error) {
      throw ValueError(fmt::format("{}: {}", arguments.shapes_file, error.what()));
    }
  }
  for (const std::string& size : arguments.sizes) problems.push_back(parse_size(size, defaults));
  if (problems.empty()) {
    for (const char* size : {"256", "512", "1024", "2048"})
      problems.push_back(parse_size(size, defaults));
  }
  return problems;
}

void run_bench(BenchArguments arguments) {
  const std::vector<bench::Problem> problems = problems_of(arguments);
  for (const bench::Problem& problem : problems) bench::check_fits(problem);
  std::vector<bench::Kernel> kernels;
  std::vector<Cells> introductions;
  for (auto& kernel : bench::builtin_kernels()) {
    if (arguments.kernels.empty()
            ? kernel.name == "meshmul"
            : std::count(arguments.kernels.begin(), arguments.kernels.end(), kernel.name) > 0)
      kernels.push_back(kernel);
  }
  if (std::count(arguments.kernels.begin(), arguments.kernels.end(), "meshmul_blas") > 0)
    kernels.push_back(start_own_blas().kernel);
  if (!arguments.skip_reference) {
    for (Library& rival : start_rivals(arguments.rivals)) {
      introductions.push_back(
          {rival.kernel.name, rival.identity.version, "kernel: " + rival.identity.kernel});
      kernels.push_back(std::move(rival.kernel));
    }
  }
  const DType type = real_type(problems.front().dtype);
  std::optional<double> peak;
  if (type == DType::f32 || type == DType::f64) peak = measure_cpu_peak(type);
  print_table(introductions, 3);
  std::vector<Race> races;
  {
    Progress progress;
    for (const bench::Problem& problem : problems) {
      arguments.settings.progress = [&](double share) {
        return progress.show(
            (static_cast<double>(races.size()) + share) / static_cast<double>(problems.size()),
            problem.label());
      };
      Race race = bench::race(kernels, problem, arguments.settings);
      if (Progress::interrupted()) break;
      if (!race.empty()) races.push_back(std::move(race));
    }
  }
  if (peak) peak = std::max(*peak, measure_cpu_peak(type));
  fmt::print("peak {}\n", peak.value_or(0) / 1e9);
  print_report(races, peak);
}

}  // namespace

void add_bench(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& command = *app.add_subcommand("bench", "Race kernels and libraries on given shapes");
  command.add_option("--sizes", arguments->sizes, "N or MxNxK")->delimiter(',');
  command.add_option("--kernels", arguments->kernels, "")->delimiter(',');
  command.add_option("--shapes", arguments->shapes_file, "");
  command.add_option("--dtype", arguments->dtype, "");
  command.add_option("--batch", arguments->defaults.batch, "");
  command.add_flag("--trans-a", arguments->defaults.trans_a, "");
  command.add_flag("--trans-b", arguments->defaults.trans_b, "");
  command.add_option("--warmup", arguments->settings.warmup, "");
  command.add_option("--iters", arguments->settings.iters, "");
  command.add_option("--rounds", arguments->settings.rounds, "");
  command.add_option("--blas", arguments->rivals.given, "");
  command.add_flag("--skip-reference", arguments->skip_reference, "");
  add_device_options(command);
  command.callback([arguments] { run_bench(*arguments); });
}

}  // namespace meshmul::cli
