// Under Precision::reproducible, a row's bits depend on its own values and B's alone.
#include <cstring>

#include "backends/cpu/cpu_device.hpp"
#include "support/devices.hpp"

namespace meshmul::test {
namespace {

using enum DType;
using Reproducible = OnEveryDevice;

constexpr int64_t depth = 1100, columns = 37;

Trial trial_of(Types types, int64_t rows, int transposes, Scaling scaling) {
  Contraction product = matrix_product(types, rows, columns, depth, transposes);
  product.precision = Precision::reproducible;
  // K as two indices, which the layouts would otherwise put in different orders.
  const Index k = product.k[0];
  product.k = {{11, k.a.scaled(100), k.b.scaled(100)}, {100, k.a, k.b}};
  if (transposes == 7) product.k = {{11, k.a, k.b}, {100, k.a.scaled(11), k.b.scaled(11)}};
  Random random(1);
  Trial trial(product, Values::real, scaling, random);
  const Index flat = flatten(in_fixed_order(product.k));
  const auto next = [&] { return std::complex(random.uniform(), random.uniform()); };
  random = Random(2);
  for (int64_t i = 0; i < depth * columns; ++i)
    trial.b.set(flat.b(i % depth) + product.n[0].b(i / depth), next());
  for (int64_t i = 0; i < depth * rows; ++i)
    trial.a.set(flat.a(i % depth) + product.m[0].a(i / depth), next());
  trial.c.fill(0.3);
  return trial;
}

std::vector<std::byte> first_row(Trial& trial, backend::Device& device,
                                 const backend::Kernel& kernel) {
  const std::vector<std::byte> result = trial.run(device, kernel);
  const int size = itemsize(trial.c.type());
  std::vector<std::byte> row(columns * size);
  for (int64_t j = 0; j < columns; ++j)
    std::memcpy(&row[j * size], &result[trial.contraction.n[0].c(j) * size], size);
  return row;
}

TEST_P(Reproducible, ARowIsTheSameInAnyBatchLayoutOrConfig) {
  Random random(3);
  for (const Types types :
       {Types{f32, f32, f32}, {bf16, bf16, f32}, {f64, f64, f64}, {c64, c64, c64}}) {
    const Scaling scaling = types.a == f64 ? Scaling{0.7, 1.3} : Scaling{};
    Trial alone = trial_of(types, 1, 0, scaling);
    ASSERT_TRUE(check_all(alone));
    const auto expected = first_row(alone, device(), *device().prepare(alone.contraction));
    for (const auto& [rows, transposes] : {std::pair{1, 2}, {3, 1}, {20, 0}, {9, 4}, {7, 7}}) {
      Trial trial = trial_of(types, rows, transposes, scaling);
      std::vector<backend::Config> configs = configs_for(trial.contraction);
      // A GPU's driver compiles a program for each.
      if (!device().traits().is_host)
        configs.resize(std::min<size_t>(configs.size(), rows == 20 && types.a == f32 ? 3 : 1));
      for (backend::Config config : configs) {
        config.parameters["slices"] = 1 + random.below(3);
        config.parameters["block_k"] = 1 + random.below(depth);
        const ThreadCount threads(1 + static_cast<int>(random.below(4)));
        ASSERT_EQ(first_row(trial, device(), *device().prepare(trial.contraction, config)),
                  expected)
            << config << '\n'
            << to_text(trial.contraction);
      }
    }
    // Every instruction set but the portable one fuses its multiplies and adds.
    cpu::CpuDevice widest;
    if (device().traits().is_host && GetParam().name != "portable" &&
        cpu::active_sets().size() > 1 && scaling.alpha == 1.0) {
      EXPECT_EQ(first_row(alone, widest, *widest.prepare(alone.contraction)), expected);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Reproducible, testing::ValuesIn(tested_devices()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace meshmul::test
