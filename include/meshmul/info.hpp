// What this build can do on this machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "meshmul/dtype.hpp"

namespace meshmul {

/// Such as "0.1.0".
MESHMUL_API std::string_view version();

struct CpuInfo {
  std::string name;
  /// The widest instruction set that the CPU has, and the one in use after MESHMUL_ISA.
  std::string best_isa, isa;
  /// Bytes: one thread's share of the first two cache levels, and all of the third.
  std::int64_t l1 = 0, l2 = 0, l3 = 0;
};

MESHMUL_API CpuInfo cpu_info();

struct KernelDescription {
  std::string name, platform, isa;
  /// Its group in the benchmarks. A rival library's is "reference".
  std::string group = "autokernel";
  /// None for a kernel that takes every type.
  std::optional<DType> lhs = std::nullopt, rhs = std::nullopt, accumulator = std::nullopt;
  /// Whether products on this machine may use it.
  bool usable = false;
  /// False if it has only been tested under emulation or on a model of its hardware.
  bool has_run_on_hardware = false;
  /// Of a library that is usable.
  std::string version = {};
};

/// The product kernels of one platform, or of all in this build; the widest instructions first.
MESHMUL_API std::vector<KernelDescription> kernels(std::string_view platform = {});

struct PlatformInfo {
  std::string name;
  /// Why it has no devices here, and what would give it some; else empty.
  std::string absence;
};

/// "cpu", "cuda" and "opencl". Starts their drivers.
MESHMUL_API std::vector<PlatformInfo> platforms();

/// Measures the best rate, in flop/s, at which `get_num_threads()` cores multiply and add in
/// registers, with the instructions that a large product of this type gets. Takes about `seconds`.
MESHMUL_API double measure_cpu_peak(DType type, double seconds = 0.2);

}  // namespace meshmul
