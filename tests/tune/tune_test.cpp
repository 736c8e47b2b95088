#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <meshmul/meshmul.hpp>

#include "backends/cpu/cpu_device.hpp"
#include "conformance/contractions.hpp"
#include "conformance/suite.hpp"
#include "io/files.hpp"
#include "tune/cache.hpp"
#include "tune/search.hpp"

namespace meshmul::tune {
namespace {

using backend::Config;
namespace fs = std::filesystem;

Contraction square(int64_t n) {
  return conformance::matrix_product({DType::f32, DType::f32, DType::f32}, n, n, n);
}

/// A device with a clock of its own, on which each config takes a stated time. A config named
/// "wrong" writes nothing, and one named "broken" cannot be prepared.
class Simulated final : public backend::HostDevice {
 public:
  explicit Simulated(std::function<double(const Config&)> seconds_of)
      : seconds_of_(std::move(seconds_of)) {}

  bool wrote = false;

  backend::Description describe() const override { return {"simulated", ""}; }
  std::vector<Config> candidates(const Contraction& /*contraction*/) const override {
    return {{"plain", {{"block", 8}}}, {"wrong", {}}, {"broken", {}}, {"other", {}}};
  }
  std::unique_ptr<backend::Kernel> prepare(const Contraction& contraction) override {
    return prepare(contraction, candidates(contraction)[0]);
  }
  std::unique_ptr<backend::Kernel> prepare(const Contraction& /*contraction*/,
                                           const Config& config) override {
    if (config.kernel == "broken") throw ValueError("it is broken");
    return std::make_unique<Kernel>(*this, config);
  }
  std::unique_ptr<backend::Kernel> prepare(const Map& /*map*/) override { return nullptr; }
  std::unique_ptr<backend::Kernel> prepare(const Reduce& /*reduce*/) override { return nullptr; }
  std::vector<Dims> weight_tiling(DType /*lhs*/, DType /*rhs*/, DType /*result*/,
                                  int64_t /*depth*/) const override {
    return {};
  }
  std::unique_ptr<backend::Event> record() override { return std::make_unique<Event>(now_); }

 private:
  struct Kernel final : backend::Kernel {
    Kernel(Simulated& device, Config chosen) : device(device), chosen(std::move(chosen)) {}
    void launch(const backend::Arguments& /*arguments*/) const override {
      device.now_ += device.seconds_of_(chosen);
      device.wrote = chosen.kernel != "wrong";
    }
    Config config() const override { return chosen; }
    Simulated& device;
    Config chosen;
  };

  struct Event final : backend::Event {
    explicit Event(double seconds) : seconds(seconds) {}
    void wait() const override {}
    double seconds_since(const backend::Event& earlier) const override {
      return seconds - static_cast<const Event&>(earlier).seconds;
    }
    double seconds;
  };

  std::function<double(const Config&)> seconds_of_;
  double now_ = 0;
};

Finding search_on(Simulated& device, std::vector<std::string>& log) {
  const auto check = [&](const std::function<void()>& call) {
    call();
    if (!device.wrote) throw Error("the result is wrong");
  };
  return search({device,
                 square(8),
                 {},
                 check,
                 600,
                 [&](const std::string& line) { log.push_back(line); },
                 [](double) { return true; }});
}

TEST(Search, WalksToTheBestNumbersAndSkipsWhatFails) {
  Simulated device([](const Config& config) {
    if (config.kernel != "plain") return config.kernel == "wrong" ? 0.01 : 9;
    return 1 + std::abs(std::log2(static_cast<double>(config.parameters.at("block")) / 64));
  });
  std::vector<std::string> log;
  const Finding finding = search_on(device, log);
  EXPECT_EQ(finding.best, (Config{"plain", {{"block", 64}}}));
  EXPECT_TRUE(finding.is_winner);
  EXPECT_NEAR(finding.speedup.value, 4, 1e-6);
  EXPECT_EQ(finding.failures.size(), 2);
  EXPECT_EQ(std::count_if(log.begin(), log.end(),
                          [](const std::string& line) { return line.starts_with("new best"); }),
            3);
}

TEST(Search, ALuckyStreakIsNoWin) {
  int calls = 0;
  Simulated device(
      [&](const Config& config) { return config.kernel == "other" && ++calls <= 6 ? 0.5 : 1; });
  std::vector<std::string> log;
  const Finding finding = search_on(device, log);
  EXPECT_EQ(finding.best.kernel, "other");
  EXPECT_FALSE(finding.is_winner);
}

TEST(Check, CatchesAKernelThatWritesNothing) {
  Simulated device([](const Config&) { return 1; });
  const auto outcomes = conformance::run_suite(
      device,
      {.cases_per_type = 0, .is_wanted = [](const std::string& name) { return name == "wrong"; }});
  EXPECT_TRUE(outcomes.at("wrong").failure.has_value());
}

class TuningCache : public testing::Test {
 protected:
  void SetUp() override { setenv("MESHMUL_CACHE_DIR", folder.c_str(), 1); }
  void TearDown() override { fs::remove_all(folder); }

  fs::path folder = fs::path(testing::TempDir()) / ("meshmul-cache-" + std::to_string(getpid()));
  cpu::CpuDevice device;
  Config odd = {"f32_4x8_portable", {{"block_k", 7}}};
};

TEST_F(TuningCache, IsUsedByLaterProductsUnlessTheySetBlocks) {
  const std::vector<float> values(size_t{20} * 20);
  const ConstView x(values.data(), {20, 20});
  store(device, square(20), odd);
  EXPECT_NE(Plan::matmul(x, x, x).describe().find("f32_4x8_portable block_k=7"), std::string::npos);
  EXPECT_EQ(Plan::matmul(x, x.transpose(), x).describe().find("block_k=7"), std::string::npos);
  EXPECT_EQ(Plan::matmul(x, x, x, {.blocksize_m = 5}).describe().find("block_k=7"),
            std::string::npos);
  const Jitted layer = jit([](const Arrays& in) { return Arrays{relu(matmul(in[0], in[0]))}; });
  EXPECT_NE(layer.lower({x}).compile().explain().find("block_k=7"), std::string::npos);
  store(device, square(20), Config{"a kernel of a later version", {}});
  EXPECT_EQ(Plan::matmul(x, x, x).describe().find("block_k=7"), std::string::npos);
}

TEST_F(TuningCache, IgnoresDamageAndOtherHardware) {
  store(device, square(9), odd);
  EXPECT_EQ(load(Simulated({}), square(9)), std::nullopt);
  const fs::path path = fs::directory_iterator(folder / "tuning")->path();
  const std::string whole = read_text(path, 1 << 20);
  for (size_t i = 0; i < whole.size(); ++i) {
    std::ofstream(path) << whole.substr(0, i);
    ASSERT_EQ(load(device, square(9)), std::nullopt);
    std::ofstream(path) << whole.substr(0, i) << '\1' << whole.substr(i + 1);
    ASSERT_EQ(load(device, square(9)), std::nullopt);
  }
  std::ofstream(path) << whole;
  EXPECT_EQ(load(device, square(9)), odd);
}

// Every later version must read this entry.
TEST_F(TuningCache, ReadsFormatOne) {
  fs::create_directories(folder / "tuning");
  std::ofstream(folder / "tuning" / "b52e8095a6598e9c.txt")
      << "meshmul tuning 1\n"
         "simulated; ; \n"
         "f32 x f32 -> f32; batch; m 9(9,0,9); n 9(0,1,1); k 9(1,9,0)\n"
         "f32_4x8_portable block_k=7\n"
         "eb330368e2cc9f99\n";
  EXPECT_EQ(load(Simulated({}), square(9)), odd);
}

TEST_F(TuningCache, LosesNoEntryAmongManyWriters) {
  constexpr int writers = 8;
  for (int writer = 0; writer < writers; ++writer) {
    if (fork() != 0) continue;
    for (int i = 0; i < 5; ++i) {
      store(device, square(1), odd);
      store(device, square(10 + writer * 5 + i), odd);
    }
    _exit(0);
  }
  while (wait(nullptr) > 0) {
  }
  for (int n = 10; n < 10 + writers * 5; ++n) EXPECT_EQ(load(device, square(n)), odd);
  EXPECT_EQ(load(device, square(1)), odd);
}

}  // namespace
}  // namespace meshmul::tune
