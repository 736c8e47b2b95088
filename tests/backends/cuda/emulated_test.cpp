// Emulated FP32 must be as accurate as FP32, on the data that is hardest for it.
#include <cmath>

#include "backends/reference/reference_device.hpp"
#include "support/devices.hpp"

namespace meshmul::test {
namespace {

using enum DType;

class Emulated : public OnEveryDevice {
 protected:
  static Trial make_trial(int64_t k, Random& random) {
    Contraction product = matrix_product({f32, f32, f32}, 20, 36, k);
    product.precision = Precision::emulated;
    return {product, Values::real, {}, random};
  }

  static std::vector<backend::Config> emulations(const Trial& trial) {
    std::vector<backend::Config> configs = configs_for(trial.contraction);
    std::erase_if(configs,
                  [](const auto& config) { return !config.kernel.starts_with("emulated"); });
    EXPECT_FALSE(configs.empty());
    return configs;
  }

  static void expect_within_bound(Trial& trial) {
    for (const backend::Config& config : emulations(trial))
      EXPECT_EQ(trial.fault_of(device(), *device().prepare(trial.contraction, config)),
                std::nullopt);
  }

  /// The norm of the error, over that of the answer.
  static double error_of(Trial& trial, const backend::Config& config) {
    const auto result = trial.run(device(), *device().prepare(trial.contraction, config));
    Contraction wide = trial.contraction;
    wide.c_type = f64;
    std::vector<double> exact(trial.c.offsets().size());
    reference::ReferenceDevice().prepare(wide)->launch(
        {trial.a.data(), trial.b.data(), exact.data()});
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      errors += std::pow(reinterpret_cast<const float*>(result.data())[i] - exact[i], 2);
      squares += exact[i] * exact[i];
    }
    return std::sqrt(errors / squares);
  }
};

TEST_P(Emulated, ErrsNoMoreThanSgemm) {
  Random random(1);
  for (const bool is_positive : {false, true}) {
    Trial trial = make_trial(2048, random);
    for (Memory* operand : {&trial.a, &trial.b}) {
      for (const int64_t offset : operand->offsets())
        operand->set(offset, is_positive ? std::abs(operand->at(offset)) : operand->at(offset));
    }
    const double sgemm = error_of(trial, {"warptiling", {{"slices", 1}}});
    for (const backend::Config& config : emulations(trial))
      EXPECT_LE(error_of(trial, config), sgemm) << config;
  }
}

TEST_P(Emulated, WideExponentRanges) {
  Random random(2);
  // Between lines, within them at random, and within them so that small values meet large ones.
  for (const int kind : {0, 1, 2}) {
    Trial trial = make_trial(64, random);
    const auto spread = [&](Memory& operand, int64_t offset, int64_t line, int64_t k, int sign) {
      const int64_t exponent = kind == 0   ? line * 37 % 120 - 60
                               : kind == 1 ? random.below(100) - 50
                                           : sign * (k * 7 % 100 - 50);
      operand.set(offset, std::ldexp(operand.at(offset).real(), static_cast<int>(exponent)));
    };
    for (const int64_t offset : trial.a.offsets())
      spread(trial.a, offset, offset / 64, offset % 64, 1);
    for (const int64_t offset : trial.b.offsets())
      spread(trial.b, offset, offset % 36, offset / 36, -1);
    expect_within_bound(trial);
  }
}

TEST_P(Emulated, InfinitiesAndNansStayInTheirLines) {
  Random random(3);
  Trial trial = make_trial(40, random);
  trial.a.set(3, INFINITY);
  trial.a.set(47, NAN);
  trial.a.set(85, 3e38);
  trial.b.set(3 * 36 + 1, 0);
  trial.b.set(9 * 36 + 35, -INFINITY);
  for (int k = 0; k < 40; ++k) trial.a.set(5 * 40 + k, k * 0x1p-149);
  expect_within_bound(trial);
}

std::vector<TestedDevice> cuda_devices() {
  std::vector<TestedDevice> devices = tested_gpus();
  std::erase_if(devices,
                [](const TestedDevice& device) { return !device.name.starts_with("cuda"); });
  return devices;
}

INSTANTIATE_TEST_SUITE_P(, Emulated, testing::ValuesIn(cuda_devices()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Emulated);

}  // namespace
}  // namespace meshmul::test
