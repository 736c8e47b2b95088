#include <array>
#include <numeric>

#include "api/platforms.hpp"
#include "api/request.hpp"
#include "base/text.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

using Pair = std::array<Operand, 2>;

void run(const PlanState& plan, std::span<const Operand> operands, void* out,
         const Scaling& scaling) {
  std::array<const void*, max_operands> data;  // NOLINT(*-member-init): filled as far as it is used
  for (size_t i = 0; i < operands.size(); ++i) data[i] = view_of(operands[i]).data();
  plan.run({data.data(), operands.size()}, out, scaling);
}

Array compute(const Request& request) {
  const PlanState& plan = cached_plan(request);
  Array result = ArrayState::allocate(host_device(), plan.result);
  run(plan, request.operands, ArrayState::of(result).buffer->data(), {});
  return result;
}

void compute(Request request, const View& out, const Scaling& scaling) {
  request.out = &out;
  request.scaled = scaling.alpha != 1.0 || scaling.beta != 0.0;
  run(cached_plan(request), request.operands, out.data(), scaling);
}

std::shared_ptr<const PlanState> plan(Request request, const ConstView& out) {
  request.out = &out;
  request.scaled = true;
  return make_plan(request);
}

Request einsum_request(std::string_view spec, std::span<const Operand> operands,
                       const Options& options) {
  if (operands.empty() || operands.size() > max_operands) {
    throw ValueError(
        concat("einsum takes from 1 to ", max_operands, " operands, not ", operands.size()));
  }
  constexpr size_t max_spec_bytes = 64 << 10;
  if (spec.size() > max_spec_bytes) {
    throw ValueError(
        concat("an einsum string may have ", max_spec_bytes, " characters, not ", spec.size()));
  }
  return {Operation::einsum, operands, options, nullptr, spec};
}

}  // namespace

Array matmul(Operand lhs, Operand rhs, const Options& options) {
  return compute({Operation::matmul, Pair{lhs, rhs}, options});
}

void matmul(Operand lhs, Operand rhs, const View& out, const Scaling& scaling,
            const Options& options) {
  compute({Operation::matmul, Pair{lhs, rhs}, options}, out, scaling);
}

Array dot(Operand lhs, Operand rhs, const Options& options) {
  return compute({Operation::dot, Pair{lhs, rhs}, options});
}

void dot(Operand lhs, Operand rhs, const View& out, const Scaling& scaling,
         const Options& options) {
  compute({Operation::dot, Pair{lhs, rhs}, options}, out, scaling);
}

Array tensordot(Operand lhs, Operand rhs, int count, const Options& options) {
  const ConstView& left = view_of(lhs);
  const ConstView& right = view_of(rhs);
  if (count < 0 || count > left.ndim() || count > right.ndim()) {
    throw ValueError(concat("tensordot: cannot sum over ", count, " axes of ", shape_of(left),
                            " and ", shape_of(right)));
  }
  Dims lhs_axes = Dims::filled(count, 0);
  Dims rhs_axes = lhs_axes;
  std::iota(lhs_axes.begin(), lhs_axes.end(), -count);
  std::iota(rhs_axes.begin(), rhs_axes.end(), 0);
  return tensordot(lhs, rhs, lhs_axes, rhs_axes, options);
}

Array tensordot(Operand lhs, Operand rhs, const Dims& lhs_axes, const Dims& rhs_axes,
                const Options& options) {
  const DotDimensionNumbers axes = {lhs_axes, rhs_axes};
  return compute({Operation::tensordot, Pair{lhs, rhs}, options, &axes});
}

void tensordot(Operand lhs, Operand rhs, const Dims& lhs_axes, const Dims& rhs_axes,
               const View& out, const Scaling& scaling, const Options& options) {
  const DotDimensionNumbers axes = {lhs_axes, rhs_axes};
  compute({Operation::tensordot, Pair{lhs, rhs}, options, &axes}, out, scaling);
}

Array dot_general(Operand lhs, Operand rhs, const DotDimensionNumbers& numbers,
                  const Options& options) {
  return compute({Operation::dot_general, Pair{lhs, rhs}, options, &numbers});
}

void dot_general(Operand lhs, Operand rhs, const DotDimensionNumbers& numbers, const View& out,
                 const Scaling& scaling, const Options& options) {
  compute({Operation::dot_general, Pair{lhs, rhs}, options, &numbers}, out, scaling);
}

Array einsum(std::string_view spec, const std::vector<Operand>& operands, const Options& options) {
  return compute(einsum_request(spec, operands, options));
}

void einsum(std::string_view spec, const std::vector<Operand>& operands, const View& out,
            const Scaling& scaling, const Options& options) {
  compute(einsum_request(spec, operands, options), out, scaling);
}

Plan Plan::matmul(const ConstView& lhs, const ConstView& rhs, const ConstView& out,
                  const Options& options) {
  return Plan(plan({Operation::matmul, Pair{lhs, rhs}, options}, out));
}

Plan Plan::dot_general(const ConstView& lhs, const ConstView& rhs,
                       const DotDimensionNumbers& numbers, const ConstView& out,
                       const Options& options) {
  return Plan(plan({Operation::dot_general, Pair{lhs, rhs}, options, &numbers}, out));
}

Plan Plan::einsum(std::string_view spec, const ConstView& lhs, const ConstView& rhs,
                  const ConstView& out, const Options& options) {
  return Plan(plan(einsum_request(spec, Pair{lhs, rhs}, options), out));
}

void Plan::run(const void* lhs, const void* rhs, void* out, const Scaling& scaling) const {
  const void* const operands[] = {lhs, rhs};
  state_->run(operands, out, scaling);
}

std::string Plan::describe() const { return state_->program.describe(); }

}  // namespace meshmul
