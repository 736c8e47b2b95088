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

/// The kernels that were named, in that order; else `meshmul` and every rival.
std::vector<bench::Kernel> choose(const std::vector<bench::Kernel>& known,
                                  const std::vector<std::string>& names) {
  std::vector<bench::Kernel> chosen;
  std::copy_if(known.begin(), known.end(), std::back_inserter(chosen),
               [&](const bench::Kernel& kernel) {
                 return names.empty() ? kernel.group != "autokernel"
                                      : kernel.kind == "reference" ||
                                            std::count(names.begin(), names.end(), kernel.name) > 0;
               });
  for (const std::string& name : names) {
    if (std::none_of(known.begin(), known.end(),
                     [&](const bench::Kernel& kernel) { return kernel.name == name; })) {
      throw ValueError(
          concat("there is no kernel ", in_quotes(name),
                 " here; use meshmul, meshmul_blas, or a usable one from `meshmul kernels`"));
    }
  }
  return chosen;
}

void run_bench(BenchArguments arguments) {
  const std::vector<bench::Problem> problems = problems_of(arguments);
  for (const bench::Problem& problem : problems) bench::check_fits(problem);
  std::vector<bench::Kernel> known = bench::builtin_kernels();
  if (std::count(arguments.kernels.begin(), arguments.kernels.end(), "meshmul_blas") > 0)
    known.push_back(start_own_blas().kernel);
  std::vector<Cells> introductions = {
      {"meshmul", std::string(version()), "kernel: " + cpu_info().isa}};
  if (!arguments.skip_reference) {
    for (Library& rival : start_rivals(arguments.rivals)) {
      introductions.push_back(
          {rival.kernel.name, rival.identity.version, "kernel: " + rival.identity.kernel});
      known.push_back(std::move(rival.kernel));
    }
  }
  const std::vector<bench::Kernel> kernels = choose(known, arguments.kernels);
  const DType type = real_type(problems.front().dtype);
  std::optional<double> peak;
  if (type == DType::f32 || type == DType::f64) peak = measure_cpu_peak(type);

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
      // A shared machine's speed drifts, so the peak is the best seen at any point in the run.
      if (peak) peak = std::max(*peak, measure_cpu_peak(type, 0.05));
    }
  }
  fmt::print("{}, {} threads, {}\n", cpu_info().name, get_num_threads(),
             name(problems.front().dtype));
  if (peak) fmt::print("Peak: {} TFLOPS, measured\n", significant(*peak / 1e12));
  print_table(introductions, 3);
  const bool all_right = print_report(races, peak);
  if (!all_right) throw Exit{exit_wrong_result};
  if (Progress::interrupted()) throw Exit{exit_interrupted};
}

}  // namespace

void add_bench(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& command = *app.add_subcommand("bench", "Race kernels and libraries on given shapes");
  command.add_option("--sizes", arguments->sizes, "Each N or MxNxK (default: 256 512 1024 2048)")
      ->delimiter(',');
  command.add_option("--shapes", arguments->shapes_file, "A CSV file of shapes or einsums");
  command.add_option("--dtype", arguments->dtype, "The operands' type")->capture_default_str();
  command.add_option("--batch", arguments->defaults.batch, "Products in each call");
  command.add_flag("--trans-a", arguments->defaults.trans_a, "Store A as K by M");
  command.add_flag("--trans-b", arguments->defaults.trans_b, "Store B as N by K");
  command.add_option("--kernels", arguments->kernels, "Our kernels to race (default: meshmul)")
      ->delimiter(',');
  command.add_option("--blas", arguments->rivals.given,
                     "A rival library, as NAME=PATH (default: those on the system)");
  command.add_flag("--skip-reference", arguments->skip_reference, "Race no rival library");
  command.add_flag("--keep-environment", arguments->rivals.keep_environment,
                   "Keep variables that hold a rival to narrower instructions");
  command.add_option("--warmup", arguments->settings.warmup, "Calls before the first round")
      ->capture_default_str();
  command.add_option("--iters", arguments->settings.iters, "Calls in a round, at least")
      ->capture_default_str();
  command
      .add_option("--rounds", arguments->settings.rounds,
                  "Rounds, in each of which the kernels are shuffled")
      ->capture_default_str();
  command.add_option("--seed", arguments->settings.seed, "Of the data and the shuffling")
      ->capture_default_str();
  add_device_options(command);
  command.callback([arguments] { run_bench(*arguments); });
}

}  // namespace meshmul::cli
