#include <gtest/gtest.h>

#include <meshmul/bench.hpp>
#include <meshmul/meshmul.hpp>

#include "bench/gpu_peaks.hpp"
#include "measure/statistics.hpp"

namespace meshmul::bench {
namespace {

Settings quick() { return {.warmup = 1, .iters = 1, .rounds = 3, .min_round_seconds = 0}; }

/// A right product, and then whatever `spoil` does on that call.
Kernel kernel_that(const std::function<void(const Arrays&, int call)>& spoil) {
  return local_kernel("tested", "tests", "custom", [spoil](const Problem&, const Arrays& arrays) {
    return [&arrays, spoil, call = 0]() mutable {
      matmul(arrays.lhs, arrays.rhs, arrays.out);
      spoil(arrays, call++);
    };
  });
}

TEST(Race, TimesEveryKernelInEveryType) {
  for (const DType type :
       {DType::f32, DType::f64, DType::f16, DType::bf16, DType::i8, DType::i64, DType::c64}) {
    const auto rows =
        race(builtin_kernels(),
             {.m = 9, .n = 33, .k = 70, .batch = 2, .trans_b = true, .dtype = type}, quick());
    EXPECT_GE(rows.size(), 2);
    for (const Row& row : rows) {
      EXPECT_EQ(row.failure, std::nullopt) << row.name;
      EXPECT_EQ(row.samples.size(), 3);
    }
  }
}

TEST(Race, AWrongKernelIsAFailureAndNeverATime) {
  const auto element = [](const Arrays& arrays) -> float& {
    return static_cast<float*>(arrays.out.data())[12'345];
  };
  const std::vector<Kernel> kernels = {
      kernel_that([&](const Arrays& arrays, int) { element(arrays) += 0.5; }),
      kernel_that([&](const Arrays& arrays, int call) { element(arrays) += call > 0 ? 1 : 0; }),
      kernel_that([](const Arrays&, int) { throw Error("broken"); }),
      kernel_that([](const Arrays& arrays, int) {
        matmul(device_put(arrays.lhs).astype(DType::bf16), arrays.rhs, arrays.out);
      }),
      local_kernel("idle", "tests", "custom", [](const Problem&, const Arrays&) { return [] {}; })};
  const auto rows = race(kernels, {.m = 150, .n = 150, .k = 150}, quick());
  ASSERT_EQ(rows.size(), kernels.size());
  for (const Row& row : rows) {
    EXPECT_TRUE(row.failure.has_value());
    EXPECT_TRUE(row.samples.empty());
  }
}

TEST(Race, RefusesWhatCannotFit) {
  EXPECT_THROW(race(builtin_kernels(), {.m = 1 << 24, .n = 1 << 24, .k = 1}), MemoryError);
  EXPECT_THROW(race(builtin_kernels(), {.m = 0, .n = 1, .k = 1}), ValueError);
}

TEST(Peaks, AreTabledOnlyForTheVeryCard) {
  EXPECT_EQ(tabled_peak("NVIDIA A100-SXM4-80GB", DType::bf16), 312e12);
  EXPECT_EQ(tabled_peak("AMD Radeon RX 7900 XTX", DType::f16), 123e12);
  EXPECT_EQ(tabled_peak("NVIDIA H200", DType::i64), std::nullopt);
  for (const char* other : {"NVIDIA L40", "NVIDIA H200 NVL", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"})
    EXPECT_EQ(tabled_peak(other, DType::f16), std::nullopt);
}

TEST(Statistics, MatchWorkedExamples) {
  EXPECT_EQ(measure::median({4, 1, 3, 2}), 2.5);
  EXPECT_EQ(measure::quantile({1, 2, 3, 4, 5}, 0.25), 2);
  // The sign test's 95% interval for ten pairs runs from the second to the ninth.
  const Estimate ratio =
      measure::paired_ratio({2, 4, 6, 8, 10, 12, 14, 16, 18, 20}, std::vector<double>(10, 2));
  EXPECT_EQ(ratio.value, 5.5);
  EXPECT_EQ(ratio.low, 2);
  EXPECT_EQ(ratio.high, 9);
}

}  // namespace
}  // namespace meshmul::bench
