#include "backends/cpu/cpu_device.hpp"

#include <algorithm>
#include <chrono>

#include "backends/cpu/driver.hpp"
#include "backends/cpu/hardware.hpp"
#include "backends/cpu/mapping.hpp"
#include "backends/cpu/pool.hpp"
#include "backends/cpu/reducing.hpp"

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
  return prepare_map(sets_, map);
}

std::unique_ptr<backend::Kernel> CpuDevice::prepare(const Reduce& reduce) {
  return prepare_reduce(sets_, reduce);
}

std::vector<Dims> CpuDevice::weight_tiling(DType lhs, DType rhs, DType result,
                                           int64_t depth) const {
  // The panels of the kernel that a large product gets, so that one tiling serves every M.
  constexpr int64_t side = 1536;
  const Contraction large = {.m = {{side, side, 0, side}},
                             .n = {{side, 0, 1, 1}},
                             .k = {{side, 1, side, 0}},
                             .a_type = lhs,
                             .b_type = rhs,
                             .c_type = result};
  const auto [problem, schedule] = best_schedule(large, sets_);
  const KernelInfo& kernel = *schedule.kernel;
  const int64_t interleave = itemsize(kernel.b_type) == itemsize(rhs) ? kernel.interleave : 1;
  std::vector<Dims> tiling = {
      {round_up(std::max<int64_t>(depth, 1), interleave), kernel.panel / problem.parts()}};
  if (interleave > 1) tiling.push_back({interleave, 1});
  return tiling;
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
