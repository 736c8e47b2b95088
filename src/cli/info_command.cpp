#include <fmt/format.h>

#include "cli/commands.hpp"
#include "io/table.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

/// The kernel that a large product of this type gets.
std::string kernel_for(const Device& device, DType type, DType result) {
  const ShapeDtypeStruct operand({1024, 1024}, type, device);
  const Jitted product = jit([&](const Arrays& x) {
    return Arrays{matmul(x[0], x[1], {.preferred_element_type = result})};
  });
  try {
    const std::string plan = product.lower({operand, operand}).compile().explain();
    const size_t start = plan.find(' ', plan.find("kernel ")) + 1;
    return plan.substr(start, plan.find_first_of(" \n", start) - start);
  } catch (const TypeError&) {
    return "not supported";
  }
}

void print_cpu() {
  const CpuInfo cpu = cpu_info();
  fmt::print(
      "{}",
      format_table({{"  threads", std::to_string(get_num_threads())},
                    {"  instructions", cpu.isa == cpu.best_isa
                                           ? cpu.isa
                                           : fmt::format("{} (set by MESHMUL_ISA; the CPU has {})",
                                                         cpu.isa, cpu.best_isa)},
                    {"  caches", fmt::format("L1 {} KiB, L2 {} KiB, L3 {} KiB", cpu.l1 >> 10,
                                             cpu.l2 >> 10, cpu.l3 >> 10)}},
                   2));
}

void print_info() {
  fmt::print("meshmul {}\n\n", version());
  for (const PlatformInfo& platform : platforms()) {
    if (!platform.absence.empty()) {
      fmt::print("{}  no devices: {}\n", platform.name, platform.absence);
      continue;
    }
    for (const Device& device : devices(platform.name))
      fmt::print("{}:{}  {}\n", platform.name, device.id(), device.device_kind());
    if (platform.name == "cpu") print_cpu();
  }
  bench::Report report;
  const Device device = report.devices.emplace_back(chosen_devices()[0]);
  fmt::print("\nOn {}:{}\n", device.platform(), device.id());
  std::vector<Cells> rows = {
      {"operands", "result", "kernel for a large product",
       device.uses_host_cores() ? "measured peak, GFLOP/s" : "maker's peak, GFLOP/s"}};
  using enum DType;
  for (const auto& [type, result] : {std::pair{f32, f32},
                                     {f64, f64},
                                     {f16, f32},
                                     {bf16, f32},
                                     {i8, i32},
                                     {c64, c64},
                                     {c128, c128}}) {
    report.update_peak(type);
    const bench::Peak* peak = report.peak_for(type);
    rows.push_back({std::string(name(type)), std::string(name(result)),
                    kernel_for(device, type, result),
                    peak != nullptr ? significant(peak->flops_per_second / 1e9) : "-"});
  }
  fmt::print("{}", format_table(rows, 3));
}

std::string status_of(const KernelDescription& kernel) {
  if (kernel.has_run_on_hardware) return "tested on hardware";
  if (kernel.platform == "cpu") return "never run on hardware; tested by emulation";
  return kernel.platform == "cuda" || kernel.isa != "any"
             ? "never run on a GPU; tested on a model"
             : "never run on a GPU; tested on a CPU driver";
}

void print_kernels() {
  std::vector<Cells> rows = {
      {"kernel", "platform", "group", "instructions", "types", "usable here", "status"}};
  for (const KernelDescription& kernel : kernels()) {
    rows.push_back({kernel.name, kernel.platform, kernel.group, kernel.isa,
                    kernel.lhs ? fmt::format("{} x {} -> {}", name(*kernel.lhs), name(*kernel.rhs),
                                             name(*kernel.accumulator))
                    : kernel.group == "reference" ? "several"
                                                  : "all",
                    kernel.usable ? "yes" : "no", status_of(kernel)});
  }
  fmt::print("{}", format_table(rows, rows[0].size()));
}

}  // namespace

void add_info(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("info", "Show the devices, the kernels that will run, and their peaks");
  add_device_options(command);
  command.callback(print_info);
}

void add_kernels(CLI::App& app) {
  app.add_subcommand("kernels", "List every kernel in this build")->callback(print_kernels);
}

}  // namespace meshmul::cli
