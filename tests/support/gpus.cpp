#include <filesystem>

#include "meshmul/error.hpp"
#include "support/devices.hpp"
#if MESHMUL_HAS_CUDA
#include "backends/cuda/platform.hpp"
#endif
#if MESHMUL_HAS_OPENCL
#include "backends/opencl/opencl_device.hpp"
#endif

namespace meshmul::test {
namespace {

using Open = std::function<std::shared_ptr<backend::Device>()>;

/// Opens the device when a test first needs it, and keeps it.
[[maybe_unused]] auto lazily(Open open) {
  return [open = std::move(open),
          kept = std::make_shared<std::shared_ptr<backend::Device>>()](std::string& absence) {
    try {
      if (!*kept) *kept = open();
    } catch (const ValueError& error) {
      absence = error.what();
    }
    return kept->get();
  };
}

}  // namespace

const std::vector<std::shared_ptr<backend::Device>>& modelled_gpus() {
  static const auto* const devices = new auto([] {
    std::vector<std::shared_ptr<backend::Device>> opened;
#ifdef MESHMUL_HAS_CUDA_MODEL
    if (!__builtin_cpu_supports("fma")) return opened;
    const auto model =
        std::filesystem::canonical("/proc/self/exe").parent_path() / "../lib/libcuda_model.so";
    constexpr std::array variables = {"MESHMUL_CUDA_DRIVER", "MESHMUL_CUBLASLT", "MESHMUL_NCCL"};
    for (const char* variable : variables) setenv(variable, model.c_str(), 1);
    opened = cuda::open_devices();
    // These load the other two libraries, before the variables go back to naming the real ones.
    for (const auto& device : opened) device->kernels();
    opened[0]->route_to(*opened[1]);
    for (const char* variable : variables) unsetenv(variable);
#endif
    return opened;
  }());
  return *devices;
}

std::vector<TestedDevice> tested_gpus() {
  std::vector<TestedDevice> devices;
#if MESHMUL_HAS_CUDA
  devices.push_back({"cuda", lazily([] { return cuda::open_devices()[0]; }), {}});
  devices.push_back({"cuda_model",
                     lazily([] {
                       return !modelled_gpus().empty()
                                  ? modelled_gpus()[0]
                                  : throw ValueError("the model needs x86-64 with FMA");
                     }),
                     {},
                     4});
#endif
#if MESHMUL_HAS_OPENCL
  devices.push_back(
      {"opencl",
       lazily([] { return std::make_shared<opencl::OpenclDevice>(opencl::find_devices().back()); }),
       {}});
  // The tilings of a GPU, within tight limits.
  devices.push_back({"opencl_gpu_model",
                     lazily([] {
                       opencl::Properties small = opencl::find_devices().back();
                       small.name += ", as a small GPU";
                       small.traits.uses_host_cores = false;
                       small.local_bytes = 32 << 10;
                       small.max_group_size = 256;
                       small.models_wmma = true;
                       return std::make_shared<opencl::OpenclDevice>(small);
                     }),
                     {"general_tiled", "wmma_f16", "wmma_bf16"},
                     4});
#endif
  return devices;
}

}  // namespace meshmul::test
