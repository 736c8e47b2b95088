#include "tune/search.hpp"

#include <algorithm>
#include <chrono>
#include <deque>

#include "base/text.hpp"
#include "measure/random.hpp"
#include "measure/timing.hpp"

namespace meshmul::tune {
namespace {

using backend::Config;
using Clock = std::chrono::steady_clock;

constexpr double min_round_seconds = 0.002;
constexpr size_t heat_size = 8;
constexpr int heat_rounds = 5;
constexpr int min_final_rounds = 7;  // with fewer, even a clean sweep could be chance
constexpr int max_final_rounds = 41;
constexpr double min_gain = 1.02;

struct Contender {
  std::shared_ptr<backend::Kernel> kernel;
  std::vector<double> seconds = {};
};

class Searcher {
 public:
  explicit Searcher(const Search& search) : search_(search), random_(1) {}

  Finding run() {
    const std::shared_ptr<backend::Kernel> standard = search_.device.prepare(search_.contraction);
    finding_.standard = finding_.best = standard->config();
    seen_.push_back(finding_.standard);
    search_.check([&] { call_seconds_ = time(*standard, 1); });
    if (call_seconds_ < min_round_seconds) call_seconds_ = time(*standard, 3);
    calls_ = 1 + static_cast<int64_t>(min_round_seconds / call_seconds_);
    finding_.tried = 1;

    // The best guess's neighbours and the other candidates take turns.
    const std::vector<Config> candidates = search_.device.candidates(search_.contraction);
    enqueue_neighbours(finding_.standard);
    for (size_t i = 1; i < candidates.size(); ++i)
      waiting_.insert(
          waiting_.begin() + static_cast<std::ptrdiff_t>(std::min(2 * i, waiting_.size())),
          candidates[i]);
    std::shared_ptr<backend::Kernel> best = standard;
    while (!waiting_.empty() && has_time_for(4)) best = run_heat(best);
    run_final(*standard, *best);
    return std::move(finding_);
  }

 private:
  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  double round_seconds() const { return call_seconds_ * static_cast<double>(calls_); }

  bool goes_on() {
    finding_.is_abandoned = finding_.is_abandoned ||
                            !search_.progress(std::min(elapsed() / search_.budget_seconds, 1.0));
    return !finding_.is_abandoned;
  }

  /// Whether so many more rounds leave time for the final.
  bool has_time_for(int rounds) {
    const double final =
        std::clamp(0.25 * search_.budget_seconds, 2 * min_final_rounds * round_seconds(),
                   2 * max_final_rounds * round_seconds());
    return goes_on() && elapsed() + rounds * round_seconds() + final < search_.budget_seconds;
  }

  double time(const backend::Kernel& kernel, int64_t calls) const {
    const double seconds = measure::seconds_on(search_.device, [&] {
      for (int64_t i = 0; i < calls; ++i) kernel.launch(search_.arrays);
    });
    return std::max(seconds / static_cast<double>(calls), 1e-9);
  }

  /// Each number in turn, halved, doubled, and in between.
  void enqueue_neighbours(const Config& config) {
    for (const double factor : {0.75, 1.5, 0.5, 2.0}) {
      for (const auto& [name, value] : config.parameters) {
        Config neighbour = config;
        neighbour.parameters[name] = std::max<int64_t>(
            static_cast<int64_t>(static_cast<double>(value) * factor), std::min<int64_t>(value, 1));
        if (neighbour != config) waiting_.push_front(std::move(neighbour));
      }
    }
  }

  /// Null if the config comes to one that was tried, or fails.
  std::shared_ptr<backend::Kernel> admit(const Config& config) {
    try {
      std::shared_ptr<backend::Kernel> kernel = search_.device.prepare(search_.contraction, config);
      if (std::find(seen_.begin(), seen_.end(), kernel->config()) != seen_.end()) return nullptr;
      seen_.push_back(kernel->config());
      ++finding_.tried;
      search_.check([&] { kernel->launch(search_.arrays); });
      return kernel;
    } catch (const std::exception& error) {
      search_.log(finding_.failures.emplace_back(concat("skipped ", config, ": ", error.what())));
      return nullptr;
    }
  }

  /// Races the next few against the best so far, in shuffled rounds that drop the laggards.
  std::shared_ptr<backend::Kernel> run_heat(const std::shared_ptr<backend::Kernel>& best) {
    std::vector<Contender> heat = {{best}};
    for (; heat.size() < heat_size && !waiting_.empty() &&
           has_time_for(2 + 2 * static_cast<int>(heat.size()));
         waiting_.pop_front()) {
      if (auto kernel = admit(waiting_.front())) heat.push_back({std::move(kernel)});
    }
    const auto median = [](const Contender& contender) {
      return measure::median(contender.seconds);
    };
    for (int round = 0; round < heat_rounds && heat.size() > 1 &&
                        (round == 0 || has_time_for(static_cast<int>(heat.size())));
         ++round) {
      random_.shuffle(std::span(heat));
      for (Contender& contender : heat)
        contender.seconds.push_back(time(*contender.kernel, calls_));
      std::sort(heat.begin(), heat.end(),
                [&](const Contender& x, const Contender& y) { return median(x) < median(y); });
      const double limit = median(heat[0]) * (1 + 0.3 / (round + 1));
      std::erase_if(heat, [&](const Contender& contender) {
        return contender.kernel != best && median(contender) > limit;
      });
    }
    const auto holder = std::find_if(heat.begin(), heat.end(), [&](const Contender& contender) {
      return contender.kernel == best;
    });
    if (holder == heat.begin() || median(*holder) < 1.01 * median(heat[0])) return best;
    search_.log(concat("new best, ", rounded(search_.contraction.flops() / median(heat[0]) / 1e9),
                       " GFLOP/s: ", heat[0].kernel->config()));
    enqueue_neighbours(heat[0].kernel->config());
    return heat[0].kernel;
  }

  /// The fastest of many noisy timings looks faster than it is, so the winner must win again.
  void run_final(const backend::Kernel& standard, const backend::Kernel& best) {
    finding_.best = best.config();
    const bool is_contested = &standard != &best;
    for (int round = 0; round < max_final_rounds && goes_on(); ++round) {
      if (round >= (is_contested ? min_final_rounds : 1) &&
          elapsed() + 2 * round_seconds() > search_.budget_seconds)
        break;
      if (is_contested && round % 2 == 0) finding_.best_seconds.push_back(time(best, calls_));
      finding_.standard_seconds.push_back(time(standard, calls_));
      if (is_contested && round % 2 == 1) finding_.best_seconds.push_back(time(best, calls_));
    }
    if (!is_contested) finding_.best_seconds = finding_.standard_seconds;
    if (finding_.is_abandoned) return;
    finding_.speedup = measure::paired_ratio(finding_.standard_seconds, finding_.best_seconds);
    finding_.is_winner = finding_.speedup.low > 1 && finding_.speedup.value >= min_gain;
  }

  const Search& search_;
  Clock::time_point start_ = Clock::now();
  measure::Random random_;
  double call_seconds_ = 0;
  int64_t calls_ = 1;  // in a round
  std::deque<Config> waiting_;
  std::vector<Config> seen_;
  Finding finding_;
};

}  // namespace

Finding search(const Search& search) { return Searcher(search).run(); }

}  // namespace meshmul::tune
