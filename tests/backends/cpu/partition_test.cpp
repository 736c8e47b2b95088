#include "backends/cpu/partition.hpp"

#include <gtest/gtest.h>

#include "conformance/contractions.hpp"

namespace meshmul::cpu {
namespace {

TEST(Partition, SharesTheWorkOutEvenlyAndOnce) {
  const std::array<int64_t, 4> shapes[] = {{4096, 4096, 4096, 1}, {1, 32'000, 4096, 1},
                                           {50'000, 24, 200, 1},  {64, 64, 500'000, 1},
                                           {16, 16, 16, 10'000},  {512, 512, 64, 96}};
  for (const auto& [m, n, k, batch] : shapes) {
    const auto [problem, schedule] = best_schedule(
        conformance::matrix_product({DType::f32, DType::f32, DType::f32}, m, n, k, 0, batch),
        active_sets());
    for (const int threads : {1, 2, 6, 64}) {
      const Partition tasks(problem, schedule, threads, schedule.slices > 1);
      std::vector<int64_t> loads(threads);
      int64_t total = 0;
      for (int64_t i = 0; i < tasks.count(); ++i) {
        const Task task = tasks[i];
        const int64_t work = task.batch.size() * task.m.size() * task.n.size() * task.k.size();
        *std::min_element(loads.begin(), loads.end()) += work;
        total += work;
      }
      EXPECT_EQ(total, m * n * k * batch);
      EXPECT_LE(*std::max_element(loads.begin(), loads.end()),
                1.35 * static_cast<double>(total) / threads)
          << m << "x" << n << "x" << k << " on " << threads;
    }
  }
}

}  // namespace
}  // namespace meshmul::cpu
