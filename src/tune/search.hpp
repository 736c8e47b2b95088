// Finds the fastest config for one contraction. It knows no back end: only names and numbers.
#pragma once

#include <functional>
#include <optional>

#include "device/device.hpp"
#include "measure/statistics.hpp"

namespace meshmul::tune {

struct Search {
  backend::Device& device;
  Contraction contraction;
  backend::Arguments arrays;
  /// Runs the call on a spoiled result, and throws if it is then wrong.
  std::function<void(const std::function<void()>&)> check;
  double budget_seconds;
  std::function<void(const std::string&)> log;
  /// Takes the share of the budget that is spent. Returning false ends the search with no winner.
  std::function<bool(double)> progress;
};

struct Finding {
  backend::Config standard, best;
  /// From fresh rounds, which the search did not choose by.
  std::vector<double> standard_seconds = {}, best_seconds = {};
  measure::Estimate speedup = {1, 1, 1};
  bool is_winner = false;
  bool is_abandoned = false;
  int tried = 0;
  std::vector<std::string> failures = {};
};

Finding search(const Search& search);

}  // namespace meshmul::tune
