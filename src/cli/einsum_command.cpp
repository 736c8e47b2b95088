#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/npy.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

struct EinsumArguments {
  std::string spec, output, dtype, precision = "default";
  std::vector<std::string> inputs;
};

void run_einsum(const EinsumArguments& arguments) {
  Options options = {.precision = parse_precision(arguments.precision)};
  if (!arguments.dtype.empty()) options.preferred_element_type = parse_dtype(arguments.dtype);
  if (arguments.inputs.size() > max_operands) {
    throw ValueError(
        fmt::format("einsum takes up to {} files, not {}", max_operands, arguments.inputs.size()));
  }
  std::vector<NpyArray> arrays;
  for (const std::string& path : arguments.inputs) arrays.push_back(read_npy(path));
  std::vector<Operand> operands;
  Arrays placed;
  placed.reserve(arrays.size());
  std::string listing;
  for (const NpyArray& array : arrays) {
    listing += concat("\n  operand ", operands.size(), " is ", arguments.inputs[operands.size()],
                      ": ", array.view.dtype(), array.view.shape());
    const bool stays = named_platform().empty() || named_platform() == "cpu";
    operands.push_back(stays ? Operand(array.view)
                             : placed.emplace_back(device_put(array.view, chosen_devices()[0])));
  }
  const Array result = [&] {
    try {
      return einsum(arguments.spec, operands, options);
    } catch (const ValueError& error) {
      throw ValueError(error.what() + listing);
    }
  }();
  write_npy(arguments.output, result.on_host().view());
}

}  // namespace

void add_einsum(CLI::App& app) {
  const auto arguments = std::make_shared<EinsumArguments>();
  CLI::App& command = *app.add_subcommand(
      "einsum", "Contract .npy files, as in: einsum 'ij,jk->ik' a.npy b.npy -o c.npy");
  command.add_option("spec", arguments->spec, "The contraction, in NumPy's einsum grammar")
      ->required();
  command.add_option("inputs", arguments->inputs, "One .npy file for each operand")->required();
  command.add_option("-o,--output", arguments->output, "The .npy file to write")->required();
  command.add_option("--dtype", arguments->dtype,
                     "The result's type (default: the operands' promotion)");
  command.add_option("--precision", arguments->precision,
                     "default, high, highest, fast, reproducible, tf32 or emulated");
  add_device_options(command);
  command.callback([arguments] { run_einsum(*arguments); });
}

}  // namespace meshmul::cli
