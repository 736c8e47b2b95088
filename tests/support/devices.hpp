// The devices that the conformance suite runs on.
#pragma once

#include <gtest/gtest.h>

#include <set>

#include "conformance/contractions.hpp"
#include "conformance/trial.hpp"

namespace meshmul::test {

using namespace conformance;

/// A count of random cases, divided by MESHMUL_TEST_DIVISOR for slow runs under emulators.
int scaled(int cases);

struct TestedDevice {
  std::string name;
  std::shared_ptr<backend::Device> device;
  /// The kernels that this entry is here to test. Those of narrower instructions have their own.
  std::set<std::string> kernels;
};

/// A CPU device for each instruction set that this CPU has, or that has a model.
std::vector<TestedDevice> tested_devices();

class OnEveryDevice : public testing::TestWithParam<TestedDevice> {
 protected:
  static backend::Device& device() { return *GetParam().device; }

  /// The device's candidates whose kernels are under test.
  static std::vector<backend::Config> configs_for(const Contraction& contraction);

  /// Checks each of those against the oracle.
  static testing::AssertionResult check_all(Trial& trial);
};

inline std::ostream& operator<<(std::ostream& out, const TestedDevice& device) {
  return out << device.name;
}

/// Sets the number of threads while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(int count);
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount();

 private:
  int saved_;
};

}  // namespace meshmul::test
