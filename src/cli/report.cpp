#include "cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "cli/table.hpp"

namespace meshmul::cli {
namespace {

using bench::Row;

const Row* find_row(const Race& race, const std::string& name) {
  const auto found =
      std::find_if(race.begin(), race.end(), [&](const Row& row) { return row.name == name; });
  return found != race.end() ? &*found : nullptr;
}

/// A row for each size and a column for each kernel, since lists of sizes are the longer ones.
std::vector<Cells> tabulate(const std::vector<Race>& races, const Cells& names,
                            const std::function<std::string(const Row&)>& cell) {
  std::vector<Cells> table = {{"size"}};
  table[0].insert(table[0].end(), names.begin(), names.end());
  for (const Race& race : races) {
    Cells cells = {race.front().problem.label()};
    for (const std::string& name : names) {
      const Row* row = find_row(race, name);
      cells.push_back(row == nullptr ? "-" : row->failure ? "FAILED" : cell(*row));
    }
    table.push_back(std::move(cells));
  }
  return table;
}

Cells names_in(const std::vector<Race>& races, const std::function<bool(const Row&)>& wanted) {
  Cells names;
  for (const Race& race : races) {
    for (const Row& row : race) {
      if (wanted(row) && std::find(names.begin(), names.end(), row.name) == names.end())
        names.push_back(row.name);
    }
  }
  return names;
}

void print_ratios(const std::vector<Race>& races) {
  const Cells names =
      names_in(races, [](const Row& row) { return row.ratio && row.kind != "reference"; });
  if (names.empty()) return;
  auto table = tabulate(races, names, [](const Row& row) {
    return row.ratio ? fmt::format("{:.2f} [{:.2f}, {:.2f}]", row.ratio->value, row.ratio->low,
                                   row.ratio->high)
                     : "-";
  });
  Cells means = {"geometric mean"};
  for (const std::string& name : names) {
    double log_sum = 0;
    int count = 0;
    for (const Race& race : races) {
      if (const Row* row = find_row(race, name); row != nullptr && row->ratio) {
        log_sum += std::log(row->ratio->value);
        ++count;
      }
    }
    means.push_back(fmt::format("{:.2f}", std::exp(log_sum / count)));
  }
  table.push_back(means);
  fmt::print("\nSpeed over the best reference [95% interval]\n");
  print_table(table);
}

}  // namespace

bool print_report(const std::vector<Race>& races, std::optional<double> peak) {
  if (races.empty()) return true;
  const Cells names = names_in(races, [](const Row&) { return true; });
  fmt::print("\nMilliseconds: median, half the interquartile range, (first call)\n");
  print_table(tabulate(races, names, [](const Row& row) {
    const bench::Estimate seconds = row.seconds();
    return fmt::format("{} {:2.0f}% ({})", significant(seconds.value * 1e3),
                       50 * (seconds.high - seconds.low) / seconds.value,
                       significant(row.first_call_seconds * 1e3, 2));
  }));

  bool above_peak = false;
  fmt::print("\nTFLOPS{}\n", peak ? ", and share of the peak" : "");
  print_table(tabulate(races, names, [&](const Row& row) {
    const std::string rate = significant(row.flops_per_second() / 1e12);
    if (!peak) return rate;
    const double share = row.flops_per_second() / *peak;
    above_peak = above_peak || share > 1;
    return fmt::format("{} {:3.0f}%{}", rate, 100 * share, share > 1 ? "!" : "");
  }));
  if (above_peak)
    fmt::print("! Above the peak, so the peak is wrong for this kernel or this moment.\n");
  print_ratios(races);

  bool all_right = true;
  fmt::print("\n");
  for (const Race& race : races) {
    for (const Row& row : race) {
      if (row.failure)
        fmt::print("FAILED: {} at {}: {}\n", row.name, row.problem.label(), *row.failure);
      all_right = all_right && !row.failure;
    }
  }
  if (all_right) fmt::print("Every result was checked, and is right.\n");
  return all_right;
}

}  // namespace meshmul::cli
