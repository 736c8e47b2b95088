// Random contractions on every kernel of a device, against the oracle.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "device/device.hpp"

namespace meshmul::conformance {

struct Outcome {
  int64_t runs = 0;
  std::optional<std::string> failure;  ///< the first
};

struct SuiteSettings {
  int cases_per_type = 60;
  std::uint64_t seed = 1;
  /// Whether a GPU gets large products and long batches too.
  bool fills_gpus = true;
  /// Which kernels to run; by default, all.
  std::function<bool(const std::string&)> is_wanted = {};
  /// Takes the share that is done. Returning false ends the suite early.
  std::function<bool(double)> progress = {};
};

/// By kernel.
std::map<std::string, Outcome> run_suite(backend::Device& device, const SuiteSettings& settings);

}  // namespace meshmul::conformance
