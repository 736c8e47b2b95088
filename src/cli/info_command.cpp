#include <fmt/format.h>

#include "cli/commands.hpp"
#include "io/table.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

/// The kernel that a large product of this type gets. Planning reads no data.
std::string kernel_for(DType type, DType result) {
  alignas(16) static const char nothing[16] = {};
  const Dims shape = {1024, 1024};
  const ConstView operand(nothing, type, shape);
  const std::string plan =
      Plan::matmul(operand, operand, ConstView(nothing, result, shape)).describe();
  return plan.substr(0, plan.find(' '));
}

void print_info() {
  const CpuInfo cpu = cpu_info();
  const int threads = get_num_threads();
  fmt::print("meshmul {}\n\n", version());
  for (const Device& device : devices("cpu"))
    fmt::print("{}:{}  {}\n", device.platform(), device.id(), device.device_kind());
  fmt::print(
      "{}",
      format_table({{"  threads", std::to_string(threads)},
                    {"  instructions", cpu.isa == cpu.best_isa
                                           ? cpu.isa
                                           : fmt::format("{} (set by MESHMUL_ISA; the CPU has {})",
                                                         cpu.isa, cpu.best_isa)},
                    {"  caches", fmt::format("L1 {} KiB, L2 {} KiB, L3 {} KiB", cpu.l1 >> 10,
                                             cpu.l2 >> 10, cpu.l3 >> 10)}},
                   2));
  fmt::print("\n");
  std::vector<Cells> rows = {
      {"operands", "result", "kernel for a large product", "measured peak, GFLOP/s"}};
  using enum DType;
  for (const auto& [type, result] : {std::pair{f32, f32},
                                     {f64, f64},
                                     {f16, f32},
                                     {bf16, f32},
                                     {i8, i32},
                                     {c64, c64},
                                     {c128, c128}}) {
    rows.push_back({std::string(name(type)), std::string(name(result)), kernel_for(type, result),
                    significant(measure_cpu_peak(type, 0.1) / 1e9)});
  }
  fmt::print("{}", format_table(rows, 3));
}

void print_kernels() {
  std::vector<Cells> rows = {
      {"kernel", "platform", "instructions", "types", "usable here", "status"}};
  for (const KernelDescription& kernel : kernels()) {
    rows.push_back(
        {kernel.name, kernel.platform, kernel.isa,
         fmt::format("{} x {} -> {}", name(kernel.lhs), name(kernel.rhs), name(kernel.accumulator)),
         kernel.usable ? "yes" : "no",
         kernel.has_run_on_hardware ? "tested on hardware"
                                    : "never run on hardware; tested by emulation"});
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
