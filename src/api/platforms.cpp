// The one file that knows which back ends there are.
#include "api/platforms.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>

#include "backends/cpu/cpu_device.hpp"
#include "backends/cpu/hardware.hpp"
#include "backends/cpu/thread_count.hpp"
#include "base/text.hpp"
#include "meshmul/error.hpp"
#include "meshmul/info.hpp"

namespace meshmul {

namespace {

constexpr int max_cpu_devices = 4096;

/// Never destroyed: products may run during exit.
std::vector<DeviceState>& cpu_states() {
  static auto* const states = [] {
    const auto backend = std::make_shared<cpu::CpuDevice>();
    auto* all = new std::vector<DeviceState>(max_cpu_devices);
    for (int id = 0; id < max_cpu_devices; ++id) (*all)[id] = {id, backend};
    return all;
  }();
  return *states;
}

std::atomic<int> cpu_devices = 0;  // until it is set

int cpu_device_count() {
  if (const int count = cpu_devices) return count;
  const char* variable = std::getenv("MESHMUL_CPU_DEVICES");
  const std::string_view text = variable != nullptr && *variable != 0 ? variable : "1";
  int count = 0;
  if (std::from_chars(text.begin(), text.end(), count).ptr != text.end() || count < 1 ||
      count > max_cpu_devices) {
    throw ValueError(concat("MESHMUL_CPU_DEVICES must be from 1 to ", max_cpu_devices, ", not ",
                            in_quotes(text)));
  }
  return count;
}

}  // namespace

Device host_device() { return cpu_states()[0].handle(); }

const Sharding& host_sharding() {
  static const auto* const sharding = new SingleDeviceSharding(host_device());
  return *sharding;
}

std::vector<Device> devices(std::string_view platform) {
  const char* preferred = platform.empty() ? std::getenv("MESHMUL_PLATFORM") : nullptr;
  if (preferred != nullptr) platform = preferred;
  if (!platform.empty() && platform != "cpu") {
    throw ValueError(concat(preferred != nullptr ? "MESHMUL_PLATFORM: " : "",
                            "there is no platform ", in_quotes(platform),
                            "; this build has 'cpu'"));
  }
  std::vector<Device> listed;
  for (DeviceState& state : std::span(cpu_states()).first(cpu_device_count()))
    listed.push_back(state.handle());
  return listed;
}

void set_cpu_devices(int count) {
  if (count < 1 || count > max_cpu_devices)
    throw ValueError(
        concat("there may be from 1 to ", max_cpu_devices, " CPU devices, not ", count));
  cpu_devices = count;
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
