#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/options.hpp"
#include "cli/progress.hpp"
#include "cli/rivals.hpp"
#include "io/table.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

struct BenchArguments {
  ProblemOptions problems;
  ReportOptions report;
  RivalOptions rivals;
  bench::Settings settings;
  std::vector<std::string> kernels, groups, libraries;
  bool skips_references = false, reverses = false;
  std::optional<bool> shuffles;
  double budget_seconds = 120;
  std::vector<std::int64_t> mesh;
};

/// The squarest grid, unless --mesh gives one.
Mesh mesh_for(const BenchArguments& arguments) {
  const std::vector<Device> all = chosen_devices();
  if (!arguments.mesh.empty())
    return make_mesh({arguments.mesh[0], arguments.mesh[1]}, {"x", "y"}, all);
  auto columns = static_cast<std::int64_t>(std::sqrt(all.size()));
  while (std::ssize(all) % columns != 0) --columns;
  return {all, {std::ssize(all) / columns, columns}, {"x", "y"}};
}

void run_sharded_bench(const BenchArguments& arguments) {
  if (!arguments.kernels.empty() || !arguments.groups.empty() || !arguments.libraries.empty() ||
      !arguments.rivals.given.empty())
    throw ValueError("a sharded product races no other kernels or libraries");
  const Mesh mesh = mesh_for(arguments);
  bench::Report report;
  report.devices = mesh.devices();
  report.notes = {fmt::format("A, B and C are each split over a mesh of {} by {}", mesh.shape()[0],
                              mesh.shape()[1])};
  arguments.report.check();
  std::vector<Cells> table = {
      {"size", "rank", "received, MB", "waiting, ms", "of the time", "peak memory, MB"}};
  for (const bench::Problem& problem : arguments.problems.problems(0)) {
    report.update_peak(problem.dtype, arguments.report.peak());
    const bench::ShardedRun run = bench::run_sharded_product(mesh, problem, arguments.settings);
    report.rows.push_back(run.row);
    for (size_t rank = 0; rank < run.ranks.size() && !run.row.failure; ++rank) {
      const bench::RankUse& use = run.ranks[rank];
      table.push_back({problem.label(), std::to_string(rank), significant(use.received_bytes / 1e6),
                       significant(use.waiting_seconds * 1e3),
                       fmt::format("{:.0f}%", 100 * use.waiting_seconds / run.row.seconds().value),
                       significant(use.peak_memory_bytes / 1e6)});
    }
  }
  fmt::print("{}\nCommunication in each call, and the part that computing did not hide\n{}",
             report.to_text(), format_table(table));
  arguments.report.finish(report);
}

void run_bench(BenchArguments arguments) {
  if (join_ranks() || !arguments.mesh.empty()) return run_sharded_bench(arguments);
  std::vector<bench::Problem> problems = arguments.problems.problems();
  bench::Report report;
  const Device device = chosen_devices()[0];
  std::vector<bench::Kernel> known = bench::builtin_kernels(device);
  if (arguments.skips_references)
    std::erase_if(known, [](const bench::Kernel& kernel) { return kernel.kind == "reference"; });
  if (device.platform() == "cpu") known.push_back(own_blas());
  std::vector<Library> libraries = start_custom_libraries(arguments.libraries);
  if (!arguments.skips_references)
    std::ranges::move(start_rivals(arguments.rivals), std::back_inserter(libraries));
  for (Library& library : libraries) {
    report.versions.emplace_back(library.kernel.name,
                                 library.identity.version + ", kernel: " + library.identity.kernel);
    known.push_back(std::move(library.kernel));
  }
  std::vector<bench::Kernel> kernels =
      bench::choose_kernels(known, arguments.kernels, arguments.groups);
  if (arguments.reverses) std::ranges::reverse(kernels);

  bench::Settings& settings = arguments.settings;
  settings.shuffle = arguments.shuffles.value_or(!arguments.reverses);
  settings.peak = arguments.report.peak();
  // Each library has its own copy of the arrays.
  const int copies = 1 + static_cast<int>(libraries.size());
  if (arguments.problems.are_defaults()) {
    const double calls = static_cast<double>(kernels.size()) * settings.calls();
    report.notes = bench::keep_within(problems, calls, arguments.budget_seconds, copies);
  }
  for (const bench::Problem& problem : problems) bench::check_fits(problem, copies);
  arguments.report.check();
  {
    Progress progress;
    settings.progress = [&](double share) {
      return progress.show(
          share,
          problems[std::min(static_cast<size_t>(share * static_cast<double>(problems.size())),
                            problems.size() - 1)]
              .label());
    };
    bench::race_all(report, kernels, problems, settings);
  }
  fmt::print("{}", report.to_text());
  arguments.report.finish(report);
  if (report.rows.empty())
    throw ValueError("none of the chosen kernels supports these types and shapes");
}

}  // namespace

void add_bench(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  bench::Settings& settings = arguments->settings;
  CLI::App& command = *app.add_subcommand("bench", "Race kernels and libraries on given shapes");
  arguments->problems.add_to(command, {"256", "512", "1024", "2048", "4096"});
  command
      .add_option("--kernels", arguments->kernels,
                  "Kernels to race beside the references (default: meshmul, and any of your own)")
      ->delimiter(',');
  command
      .add_option("--groups", arguments->groups,
                  "Whole groups to race: meshmul, cblas, autokernel, custom; and on GPUs, those in "
                  "`meshmul kernels`")
      ->delimiter(',');
  command.add_option("--library", arguments->libraries,
                     "Your own kernel in a shared library, as NAME=PATH");
  add_rival_options(command, arguments->rivals, arguments->skips_references);
  command.add_option("--baseline", settings.baseline,
                     "The kernel that ratios are taken against (default: the best reference)");
  command
      .add_option("--mesh", arguments->mesh,
                  "Split each product over ROWSxCOLUMNS devices (default under mpirun: all, in the "
                  "squarest grid)")
      ->delimiter('x')
      ->expected(2);
  command.add_option("--warmup", settings.warmup, "Calls before the first round")
      ->capture_default_str();
  command.add_option("--iters", settings.iters, "Calls in a round, at least")
      ->capture_default_str();
  command.add_option("--rounds", settings.rounds, "Rounds; a figure is their median")
      ->capture_default_str();
  command.add_flag_function(
      "--shuffle,!--no-shuffle",
      [arguments = arguments.get()](std::int64_t count) { arguments->shuffles = count > 0; },
      "Shuffle the kernels in each round (default, unless --reverse)");
  command.add_flag("--reverse", arguments->reverses, "Run the kernels in reverse order");
  command.add_flag("--cold", settings.cold, "Empty the caches before each call");
  command.add_option("--seed", settings.seed, "Of the data and the shuffling")
      ->capture_default_str();
  command
      .add_option("--budget", arguments->budget_seconds, "Seconds that the default sizes may take")
      ->capture_default_str()
      ->check(positive());
  arguments->report.add_to(command);
  add_device_options(command);
  command.callback([arguments] { run_bench(*arguments); });
}

}  // namespace meshmul::cli
