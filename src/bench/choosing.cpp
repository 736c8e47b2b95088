// Which kernels and sizes a run takes.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/text.hpp"
#include "bench/gpu_peaks.hpp"
#include "bench/problem.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::bench {
namespace {

size_t edit_distance(std::string_view x, std::string_view y) {
  std::vector<size_t> row(y.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : x) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < y.size(); ++j) {
      const size_t replaced = diagonal + (std::tolower(static_cast<unsigned char>(letter)) ==
                                                  std::tolower(static_cast<unsigned char>(y[j]))
                                              ? 0
                                              : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replaced, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

void check_known(const std::string& name, const std::set<std::string>& known, const char* what) {
  if (known.contains(name)) return;
  std::string near;
  std::string all;
  for (const std::string& other : known) {
    all += (all.empty() ? "" : ", ") + other;
    if (other.find(name) != std::string::npos ||
        edit_distance(name.substr(0, 200), other) <= std::max<size_t>(2, name.size() / 4))
      near += (near.empty() ? "" : ", ") + other;
  }
  throw ValueError(concat("there is no ", what, ' ', in_quotes(name),
                          near.empty() ? "; there are: " + all : "; did you mean: " + near));
}

}  // namespace

std::vector<Kernel> choose_kernels(const std::vector<Kernel>& known,
                                   const std::vector<std::string>& names,
                                   const std::vector<std::string>& groups) {
  std::set<std::string> known_names;
  std::set<std::string> known_groups;
  for (const Kernel& kernel : known) {
    if (!known_names.insert(kernel.name).second)
      throw ValueError(concat("two kernels are named ", in_quotes(kernel.name)));
    known_groups.insert(kernel.group);
  }
  for (const std::string& name : names) check_known(name, known_names, "kernel");
  for (const std::string& group : groups) check_known(group, known_groups, "group");
  std::vector<Kernel> chosen;
  for (const std::string& name : names) {
    chosen.push_back(*std::find_if(known.begin(), known.end(),
                                   [&](const Kernel& kernel) { return kernel.name == name; }));
    if (const auto count = std::count(names.begin(), names.begin() + std::ssize(chosen), name);
        count > 1)
      chosen.back().name += concat('#', count);
  }
  for (const Kernel& kernel : known) {
    const bool is_wanted = names.empty() && groups.empty()
                               ? kernel.kind != "meshmul" || kernel.group == "meshmul"
                               : kernel.kind == "reference" ||
                                     std::count(groups.begin(), groups.end(), kernel.group) > 0;
    if (is_wanted && std::count(names.begin(), names.end(), kernel.name) == 0)
      chosen.push_back(kernel);
  }
  return chosen;
}

double estimate_seconds(const Problem& problem) {
  const backend::Traits traits = backend_of(device_of(problem)).traits();
  if (traits.uses_host_cores)
    return problem.flops() / ((traits.is_host ? 0.7 : 0.3) * measure_cpu_peak(problem.dtype, 0));
  constexpr double launch_seconds = 5e-6;
  return launch_seconds +
         problem.flops() /
             (0.5 * tabled_peak(device_of(problem).device_kind(), problem.dtype).value_or(1e12));
}

std::vector<std::string> keep_within(std::vector<Problem>& problems, double calls,
                                     double budget_seconds, int copies) {
  std::vector<std::string> notes;
  std::vector<Problem> kept;
  for (const Problem& problem : problems) {
    const double seconds = calls * estimate_seconds(problem);
    const std::string start = concat("left out ", problem.dtype, ' ', problem.label(), ": ");
    try {
      check_fits(problem, copies);
    } catch (const MemoryError& error) {
      notes.push_back(start + error.what());
      continue;
    }
    if (seconds > budget_seconds && !kept.empty()) {
      notes.push_back(concat(start, "it would take about ", whole(std::ceil(seconds)),
                             " s, beyond the budget"));
      continue;
    }
    budget_seconds -= seconds;
    kept.push_back(problem);
  }
  problems = std::move(kept);
  return notes;
}

}  // namespace meshmul::bench
