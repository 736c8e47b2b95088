// The one file that knows which back ends there are.
#include "api/platforms.hpp"

#include <algorithm>

#include "backends/cpu/cpu_device.hpp"
#include "backends/cpu/hardware.hpp"
#include "backends/cpu/thread_count.hpp"
#include "base/text.hpp"
#include "meshmul/error.hpp"
#include "meshmul/info.hpp"

namespace meshmul {

DeviceState& host_device() {
  // Never destroyed: products may run during exit.
  static auto* const state = new DeviceState{0, std::make_unique<cpu::CpuDevice>()};
  return *state;
}

std::vector<Device> devices(std::string_view platform) {
  if (!platform.empty() && platform != "cpu") {
    throw ValueError(
        concat("there is no platform ", in_quotes(platform), "; this build has 'cpu'"));
  }
  return {host_device().handle()};
}

Array::Array(const Dims& shape, const ConstView& values)
    : Array(ArrayState::copy_of(host_device(), values, values.dtype()).reshape(shape)) {}

Array device_put(Operand values, std::optional<Device> device) {
  const Device target = device ? *device : devices().front();
  if (values.array() != nullptr && values.array()->device() == target) return *values.array();
  return ArrayState::copy_of(DeviceState::of(target), view_of(values), view_of(values).dtype());
}

int get_num_threads() { return cpu::thread_count(); }
void set_num_threads(int count) { cpu::set_thread_count(count); }

std::string_view version() { return MESHMUL_VERSION; }

CpuInfo cpu_info() {
  const cpu::Hardware& found = cpu::hardware();
  return {found.name,
          cpu::usable_sets(found.features).front()->isa,
          cpu::active_sets().front()->isa,
          found.l1,
          found.l2,
          found.l3};
}

std::vector<KernelDescription> kernels() {
  const cpu::KernelSets& active = cpu::active_sets();
  std::vector<KernelDescription> all;
  for (const cpu::KernelSet* set : cpu::built_sets()) {
    const bool usable = std::find(active.begin(), active.end(), set) != active.end();
    for (const cpu::KernelInfo& kernel : cpu::items(set->kernels)) {
      all.push_back({kernel.name, "cpu", set->isa, kernel.a_type, kernel.b_type, kernel.c_type,
                     usable, set->has_run_on_hardware});
    }
  }
  return all;
}

double measure_cpu_peak(DType type, double seconds) {
  if (type != DType::f32 && type != DType::f64)
    throw TypeError(concat("peaks are measured for f32 and f64, not ", type));
  return cpu::measure_peak(cpu::active_sets(), type, cpu::thread_count(), seconds);
}

}  // namespace meshmul

// For threadpoolctl, which finds a library's thread pool by its C symbols.
extern "C" MESHMUL_API int meshmul_get_num_threads() noexcept {
  try {
    return meshmul::get_num_threads();
  } catch (const meshmul::Error&) {
    return 0;
  }
}

extern "C" MESHMUL_API void meshmul_set_num_threads(int count) noexcept {
  meshmul::set_num_threads(std::clamp(count, 1, meshmul::cpu::max_threads));
}
