#include "backends/cpu/cpu_device.hpp"

#include <algorithm>
#include <chrono>

#include "backends/cpu/copy.hpp"
#include "backends/cpu/driver.hpp"
#include "backends/cpu/hardware.hpp"
#include "backends/cpu/pool.hpp"

namespace meshmul::cpu {

backend::Description CpuDevice::describe() const { return {"cpu", hardware().name}; }

std::vector<backend::Config> CpuDevice::candidates(const Contraction& contraction) const {
  if (contraction.flops() == 0) return {prepare_product(sets_, contraction, nullptr)->config()};
  return candidate_configs(contraction, sets_);
}

std::unique_ptr<backend::Kernel> CpuDevice::prepare(const Contraction& contraction) {
  return prepare_product(sets_, contraction, nullptr);
}

std::unique_ptr<backend::Kernel> CpuDevice::prepare(const Contraction& contraction,
                                                    const backend::Config& config) {
  return prepare_product(sets_, contraction, &config);
}

std::unique_ptr<backend::Kernel> CpuDevice::prepare(const Map& map) {
  return prepare_copy(sets_, map);
}

double measure_peak(const KernelSets& sets, DType type, int threads, double seconds) {
  using Clock = std::chrono::steady_clock;
  const KernelInfo& kernel = main_kernel(sets, type);
  // Many short tasks, so that no core idles; a trial lasts some milliseconds.
  constexpr int64_t steps = 20'000;
  const int64_t tasks = int64_t{256} * threads;
  const double flops = 2.0 * kernel.rows * kernel.columns * steps * static_cast<double>(tasks);
  double peak = 0;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  do {
    TaskQueue queue(tasks);
    const auto start = Clock::now();
    run_together(threads, flops, [&] {
      while (queue.next()) kernel.spin(steps);
    });
    peak = std::max(peak, flops / std::chrono::duration<double>(Clock::now() - start).count());
  } while (Clock::now() < deadline);
  return peak;
}

}  // namespace meshmul::cpu
