#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "meshmul/export.hpp"

namespace meshmul {

struct DeviceState;

/// Somewhere that arrays live and products run. A cheap handle, valid for the whole program.
class MESHMUL_API Device {
 public:
  /// Counts from 0 within the platform.
  int id() const;
  /// "cpu", "cuda" or "opencl".
  std::string platform() const;
  /// The hardware's name.
  std::string device_kind() const;
  /// True of CPU devices, and of those of an OpenCL driver for the CPU.
  bool uses_host_cores() const;

  friend bool operator==(const Device&, const Device&) = default;

 private:
  friend struct DeviceState;
  explicit Device(DeviceState* state) : state_(state) {}

  DeviceState* state_;
};

/// The devices of a platform; else of MESHMUL_PLATFORM; else of the best platform present: CUDA, an
/// OpenCL GPU, or the CPU. Throws ValueError, saying what to install, if it has none.
MESHMUL_API std::vector<Device> devices(std::string_view platform = {});

/// Sets how many CPU devices `devices()` lists, from 1 to 4,096. They share the cores. Until it is
/// set, it is MESHMUL_CPU_DEVICES, else 1. Arrays on devices that are no longer listed stay valid.
MESHMUL_API void set_cpu_devices(int count);

/// The most threads that one product uses, the caller's included. Until it is set, it is
/// MESHMUL_NUM_THREADS, else OMP_NUM_THREADS, else the CPUs that this process may use.
MESHMUL_API int get_num_threads();

/// Throws ValueError unless `count` is from 1 to 1,024.
MESHMUL_API void set_num_threads(int count);

}  // namespace meshmul
