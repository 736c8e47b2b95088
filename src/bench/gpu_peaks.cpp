#include "bench/gpu_peaks.hpp"

#include "base/dtypes.hpp"

namespace meshmul::bench {
namespace {

/// In TFLOPS, or zero. f32 is without TF32; the others use matrix units, without sparsity.
struct Gpu {
  std::string_view name;
  double f32, f64, sixteen_bit, int8;
};

constexpr Gpu gpus[] = {
    {"NVIDIA H100 80GB HBM3", 67, 67, 989, 1979}, {"NVIDIA H100 PCIe", 51, 51, 756, 1513},
    {"NVIDIA H200", 67, 67, 989, 1979},           {"NVIDIA A100", 19.5, 19.5, 312, 624},
    {"NVIDIA L40S", 91.6, 0, 362, 733},           {"NVIDIA L4", 30.3, 0, 121, 242},
    {"Radeon RX 7900 XTX", 61, 0, 123, 123},
};

/// A name may be followed by a size, but NVL parts and MIG slices are slower.
bool is_named(std::string_view kind, std::string_view name) {
  const size_t start = kind.find(name);
  if (start == std::string_view::npos) return false;
  const std::string_view rest = kind.substr(start + name.size());
  return rest.empty() ||
         ((rest[0] == ' ' || rest[0] == '-') && rest.find("NVL") == std::string_view::npos &&
          rest.find("MIG") == std::string_view::npos);
}

}  // namespace

std::optional<double> tabled_peak(std::string_view device_kind, DType type) {
  for (const Gpu& gpu : gpus) {
    if (!is_named(device_kind, gpu.name)) continue;
    double tflops = 0;
    if (real_type(type) == DType::f32) tflops = gpu.f32;
    if (real_type(type) == DType::f64) tflops = gpu.f64;
    if (type == DType::f16 || type == DType::bf16) tflops = gpu.sixteen_bit;
    if (type == DType::i8 || type == DType::u8) tflops = gpu.int8;
    if (tflops > 0) return tflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace meshmul::bench
