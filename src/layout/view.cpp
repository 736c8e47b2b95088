#include "meshmul/view.hpp"

#include <cmath>

#include "base/dtypes.hpp"
#include "base/text.hpp"
#include "layout/shape.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

void check_data(const ConstView& view) {
  if (view.size() == 0) return;
  if (view.data() == nullptr)
    throw ValueError(concat("a view of ", shape_of(view), " has no data"));
  const auto alignment = static_cast<std::uintptr_t>(itemsize(real_type(view.dtype())));
  if ((reinterpret_cast<std::uintptr_t>(view.data()) & (alignment - 1)) != 0) {
    throw ValueError(
        concat("a view of ", shape_of(view), " is not aligned to ", alignment, " bytes"));
  }
}

}  // namespace

ConstView::ConstView(const void* data, DType dtype, Dims shape)
    : data_(data), dtype_(dtype), shape_(std::move(shape)), size_(checked_size(shape_)) {
  strides_ = row_major_strides(shape_);
  check_data(*this);
}

ConstView::ConstView(const void* data, DType dtype, Dims shape, Dims strides)
    : data_(data),
      dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      size_(checked_size(shape_)) {
  if (strides_.size() != shape_.size()) {
    throw ValueError(
        concat("a view of ", shape_of(*this), " needs one stride for each axis, not ", strides_));
  }
  double reach = 0;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    reach += static_cast<double>(shape_[axis]) * std::fabs(static_cast<double>(strides_[axis]));
  }
  if (reach > 0x1p58) {
    throw ValueError(
        concat("the strides ", strides_, " of ", shape_of(*this), " reach past any memory"));
  }
  check_data(*this);
}

ConstView ConstView::transpose() const {
  ConstView view = *this;
  std::reverse(view.shape_.begin(), view.shape_.end());
  std::reverse(view.strides_.begin(), view.strides_.end());
  return view;
}

ConstView ConstView::transpose(const Dims& axes) const {
  if (axes.size() != shape_.size()) {
    throw ValueError(concat("transpose: ", axes, " does not list every axis of ", shape_of(*this)));
  }
  const Dims order = normalize_axes("transpose", axes, shape_of(*this));
  ConstView view = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    view.shape_[axis] = shape_[order[axis]];
    view.strides_[axis] = strides_[order[axis]];
  }
  return view;
}

}  // namespace meshmul
