// The tuner and the conformance suite, on benchmark problems and public devices.
#include "meshmul/tools.hpp"

#include "api/platforms.hpp"
#include "base/text.hpp"
#include "bench/problem.hpp"
#include "conformance/suite.hpp"
#include "meshmul/error.hpp"
#include "tune/cache.hpp"
#include "tune/search.hpp"

namespace meshmul::bench {

std::optional<Tuned> tune(const Problem& problem, const TuneSettings& settings) {
  if (!(settings.budget_seconds > 0 && settings.budget_seconds <= 1e6))
    throw ValueError(
        concat("the budget must be from 0 to a million seconds, not ", settings.budget_seconds));
  check_fits(problem);
  Data data(problem, settings.seed);
  const Arrays& arrays = data.arrays();
  backend::Device& device = backend_of(host_device());
  const Contraction contraction = geometry_of(problem).contraction;
  const auto check = [&](const std::function<void()>& call) {
    data.spoil_result();
    call();
    if (const auto fault = data.check_result()) throw Error(*fault);
  };
  const tune::Finding finding = tune::search(
      {device,
       contraction,
       {arrays.lhs.data(), arrays.rhs.data(), arrays.out.data()},
       check,
       settings.budget_seconds,
       [&](const std::string& line) { return settings.log ? settings.log(line) : void(); },
       [&](double share) { return !settings.progress || settings.progress(share); }});
  if (finding.is_abandoned) return std::nullopt;
  Tuned tuned = {problem,
                 concat(finding.standard),
                 concat(finding.best),
                 measure::median(finding.standard_seconds),
                 measure::median(finding.best_seconds),
                 finding.speedup,
                 finding.tried,
                 finding.failures};
  try {
    // A search that had no time to try anything says nothing against an earlier winner.
    if (finding.tried > 1)
      tune::store(device, contraction,
                  finding.is_winner ? std::optional(finding.best) : std::nullopt);
    tuned.is_kept = finding.is_winner;
  } catch (const ValueError& error) {
    tuned.save_error = error.what();
  }
  return tuned;
}

std::vector<KernelCheck> check_kernels(const Device& device, std::uint64_t seed,
                                       const Progress& progress) {
  std::vector<KernelCheck> checks;
  for (auto& [name, outcome] :
       conformance::run_suite(backend_of(device), {.seed = seed, .progress = progress}))
    checks.push_back({name, outcome.runs, std::move(outcome.failure)});
  return checks;
}

}  // namespace meshmul::bench
