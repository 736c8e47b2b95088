#include "runtime/program.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"
#include "tune/cache.hpp"

namespace meshmul {
namespace {

using Operation = std::variant<Contraction, Map>;

constexpr std::uint8_t one = 1;

std::unique_ptr<backend::Kernel> prepare(backend::Device& device, const Operation& operation) {
  return std::visit([&](const auto& chosen) { return tune::prepare(device, chosen); }, operation);
}

/// Makes the operation write a dense array, and returns the copy from there to its former result.
Map redirect_result(Operation& operation) {
  std::vector<IndexGroup*> groups;
  if (auto* product = std::get_if<Contraction>(&operation)) {
    groups = {&product->batch, &product->m, &product->n};
  } else {
    groups = {&std::get<Map>(operation).indices};
  }
  std::vector<Index*> indices;
  for (IndexGroup* group : groups) {
    for (Index& index : *group) indices.push_back(&index);
  }
  std::sort(indices.begin(), indices.end(), [](const Index* x, const Index* y) {
    return std::abs(x->c.stride()) < std::abs(y->c.stride());
  });
  const DType type = std::visit([](const auto& chosen) { return chosen.c_type; }, operation);
  Map copy = {{}, type, type};
  for (Index* index : indices) {
    const int64_t stride = extent_of(copy.indices);
    copy.indices.push_back({.extent = index->extent, .a = stride, .c = index->c});
    index->c = stride;
  }
  return copy;
}

}  // namespace

Program::Program(backend::Device& device, std::vector<Step> steps, std::vector<Footprint> operands,
                 std::optional<Footprint> out)
    : device_(device),
      steps_(std::move(steps)),
      operands_(std::move(operands)),
      out_(std::move(out)) {
  for (const Step& step : steps_) kernels_.push_back(prepare(device_, step.operation));
}

void Program::run(std::span<const void* const> operands, void* out, const Scaling& scaling) const {
  std::vector<std::shared_ptr<backend::Buffer>> partial_results;
  const auto count = static_cast<int>(operands.size());
  const auto address = [&](int array) -> const void* {
    if (array == Step::scalar_one) return &one;
    return array < count ? operands[array] : partial_results[array - count]->data();
  };
  const Step& last = steps_.back();
  if (scaling.alpha == 0.0) return kernels_.back()->launch({nullptr, nullptr, out, scaling});
  for (size_t i = 0; i + 1 < steps_.size(); ++i) {
    const Step& step = steps_[i];
    partial_results.push_back(device_.allocate(step.result_bytes));
    kernels_[i]->launch({address(step.a), address(step.b), partial_results.back()->data()});
    for (const int used : {step.a, step.b}) {
      if (used >= count) partial_results[used - count].reset();
    }
  }
  finish({address(last.a), address(last.b), out, scaling});
}

bool Program::overlaps(int array, const void* data, const void* out) const {
  const bool is_operand = array >= 0 && array < static_cast<int>(operands_.size());
  return is_operand && out_ && out_->may_overlap(out, operands_[array], data);
}

void Program::finish(const backend::Arguments& arguments) const {
  const Step& last = steps_.back();
  if (overlaps(last.a, arguments.a, arguments.c) || overlaps(last.b, arguments.b, arguments.c)) {
    finish_by_copy(arguments);
  } else {
    kernels_.back()->launch(arguments);
  }
}

void Program::finish_by_copy(backend::Arguments arguments) const {
  Operation operation = steps_.back().operation;
  Map copy = redirect_result(operation);
  const auto copy_out = device_.prepare(copy);
  const auto dense = device_.allocate(extent_of(copy.indices) * itemsize(copy.c_type));
  void* out = std::exchange(arguments.c, dense->data());
  if (arguments.scaling.beta != 0.0) {
    for (Index& index : copy.indices) std::swap(index.a, index.c);
    device_.prepare(copy)->launch({.a = out, .c = dense->data()});
  }
  prepare(device_, operation)->launch(arguments);
  copy_out->launch({.a = dense->data(), .c = out});
}

std::string Program::describe() const {
  std::string text;
  for (const auto& kernel : kernels_) text += concat(text.empty() ? "" : "\n", kernel->config());
  return text;
}

}  // namespace meshmul
