#include "contraction/equation.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

constexpr int64_t unlabelled = -1;

/// Labels the axes of two operands, one label at a time.
class PairLabeller {
 public:
  PairLabeller(std::string_view operation, const Shape& lhs, const Shape& rhs)
      : operation_(operation), lhs_(lhs), rhs_(rhs) {
    equation_.inputs = {Dims::filled(lhs.dims.size(), unlabelled),
                        Dims::filled(rhs.dims.size(), unlabelled)};
  }

  void contract(int64_t lhs_axis, int64_t rhs_axis) {
    require_equal("contracting", lhs_axis, rhs_axis);
    add(lhs_axis, rhs_axis, lhs_.dims[lhs_axis]);
  }

  void batch(int64_t lhs_axis, int64_t rhs_axis) {
    require_equal("batch", lhs_axis, rhs_axis);
    broadcast(lhs_axis, rhs_axis);
  }

  /// A batch axis that either operand may lack (a negative axis), or have with size 1.
  void broadcast(int64_t lhs_axis, int64_t rhs_axis) {
    const int64_t lhs_size = lhs_axis < 0 ? 1 : lhs_.dims[lhs_axis];
    const int64_t rhs_size = rhs_axis < 0 ? 1 : rhs_.dims[rhs_axis];
    if (lhs_size != 1 && rhs_size != 1) require_equal("batch", lhs_axis, rhs_axis);
    equation_.output.push_back(add(lhs_axis, rhs_axis, lhs_size == 1 ? rhs_size : lhs_size));
  }

  /// Keeps the other axes: those of lhs, then those of rhs.
  Equation finish() {
    for (int64_t axis = 0; axis < lhs_.rank(); ++axis) {
      if (equation_.inputs[0][axis] == unlabelled) broadcast(axis, -1);
    }
    for (int64_t axis = 0; axis < rhs_.rank(); ++axis) {
      if (equation_.inputs[1][axis] == unlabelled) broadcast(-1, axis);
    }
    return std::move(equation_);
  }

 private:
  void require_equal(std::string_view role, int64_t lhs_axis, int64_t rhs_axis) const {
    if (lhs_.dims[lhs_axis] == rhs_.dims[rhs_axis]) return;
    throw ValueError(concat(operation_, ": ", role, " sizes differ: lhs ", lhs_, " axis ", lhs_axis,
                            " is ", lhs_.dims[lhs_axis], ", rhs ", rhs_, " axis ", rhs_axis, " is ",
                            rhs_.dims[rhs_axis]));
  }

  int64_t add(int64_t lhs_axis, int64_t rhs_axis, int64_t extent) {
    const auto label = static_cast<int64_t>(equation_.extents.size());
    equation_.extents.push_back(extent);
    if (lhs_axis >= 0) equation_.inputs[0][lhs_axis] = label;
    if (rhs_axis >= 0) equation_.inputs[1][rhs_axis] = label;
    return label;
  }

  std::string_view operation_;
  const Shape& lhs_;
  const Shape& rhs_;
  Equation equation_;
};

void require_paired(std::string_view operation, std::string_view role, const Dims& lhs,
                    const Dims& rhs) {
  if (lhs.size() == rhs.size()) return;
  throw ValueError(concat(operation, ": lhs and rhs need the same number of ", role, " axes, not ",
                          lhs, " and ", rhs));
}

/// StableHLO's axes are never negative, and no axis has two roles.
void check_general_axes(std::string_view side, const Shape& shape, const Dims& batch,
                        const Dims& contracting) {
  Dims axes = batch;
  for (const int64_t axis : contracting) axes.push_back(axis);
  const std::string operation = concat("dot_general: ", side);
  for (const int64_t axis : axes) {
    if (axis < 0)
      throw ValueError(concat(operation, ": axis ", axis, " of ", shape, " is negative"));
  }
  normalize_axes(operation, axes, shape);
}

}  // namespace

Dims Equation::output_dims() const {
  Dims dims;
  for (const int64_t label : output) dims.push_back(extents[label]);
  return dims;
}

Equation matmul_equation(const Shape& lhs, const Shape& rhs) {
  if (lhs.rank() == 0 || rhs.rank() == 0) {
    throw ValueError(
        concat("matmul: each operand needs at least one axis, but they are ", lhs, " and ", rhs));
  }
  PairLabeller labeller("matmul", lhs, rhs);
  labeller.contract(lhs.rank() - 1, std::max<int64_t>(rhs.rank() - 2, 0));
  for (int64_t from_end = std::max(lhs.rank(), rhs.rank()); from_end > 2; --from_end) {
    labeller.broadcast(lhs.rank() - from_end, rhs.rank() - from_end);
  }
  return labeller.finish();
}

Equation dot_equation(const Shape& lhs, const Shape& rhs) {
  PairLabeller labeller("dot", lhs, rhs);
  if (lhs.rank() > 0 && rhs.rank() > 0)
    labeller.contract(lhs.rank() - 1, std::max<int64_t>(rhs.rank() - 2, 0));
  return labeller.finish();
}

Equation tensordot_equation(const Shape& lhs, const Shape& rhs, const Dims& lhs_axes,
                            const Dims& rhs_axes) {
  require_paired("tensordot", "contracting", lhs_axes, rhs_axes);
  const Dims lhs_summed = normalize_axes("tensordot: lhs", lhs_axes, lhs);
  const Dims rhs_summed = normalize_axes("tensordot: rhs", rhs_axes, rhs);
  PairLabeller labeller("tensordot", lhs, rhs);
  for (size_t i = 0; i < lhs_summed.size(); ++i) labeller.contract(lhs_summed[i], rhs_summed[i]);
  return labeller.finish();
}

Equation dot_general_equation(const Shape& lhs, const Shape& rhs,
                              const DotDimensionNumbers& numbers) {
  require_paired("dot_general", "batch", numbers.lhs_batch, numbers.rhs_batch);
  require_paired("dot_general", "contracting", numbers.lhs_contracting, numbers.rhs_contracting);
  check_general_axes("lhs", lhs, numbers.lhs_batch, numbers.lhs_contracting);
  check_general_axes("rhs", rhs, numbers.rhs_batch, numbers.rhs_contracting);
  PairLabeller labeller("dot_general", lhs, rhs);
  for (size_t i = 0; i < numbers.lhs_batch.size(); ++i)
    labeller.batch(numbers.lhs_batch[i], numbers.rhs_batch[i]);
  for (size_t i = 0; i < numbers.lhs_contracting.size(); ++i) {
    labeller.contract(numbers.lhs_contracting[i], numbers.rhs_contracting[i]);
  }
  return labeller.finish();
}

}  // namespace meshmul
