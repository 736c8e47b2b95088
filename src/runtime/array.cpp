#include <algorithm>

#include "base/text.hpp"
#include "meshmul/error.hpp"
#include "runtime/program.hpp"
#include "runtime/state.hpp"

namespace meshmul {
namespace {

void copy(backend::Device& device, const ConstView& from, const View& to) {
  Map map = {{}, from.dtype(), to.dtype()};
  for (int axis = 0; axis < from.ndim(); ++axis) {
    map.indices.push_back(
        {.extent = from.shape()[axis], .a = from.strides()[axis], .c = to.strides()[axis]});
  }
  const void* const operands[] = {from.data()};
  Program(device, {{std::move(map), 0, Step::scalar_one, 0}}, {Footprint(from)}, Footprint(to))
      .run(operands, to.data(), {});
}

}  // namespace

int Device::id() const { return state_->id; }
std::string Device::platform() const { return state_->backend->describe().platform; }
std::string Device::device_kind() const { return state_->backend->describe().kind; }

void check_out(std::string_view operation, const ConstView& out, const Dims& dims) {
  if (out.shape() != dims) {
    throw ValueError(
        concat(operation, ": out is ", shape_of(out), ", but the result's shape is ", dims));
  }
  if (Footprint(out).may_overlap_itself()) {
    throw ValueError(concat(operation, ": the elements of out overlap each other: it is ",
                            shape_of(out), " with strides ", out.strides()));
  }
}

Array ArrayState::share(DeviceState& device, std::shared_ptr<backend::Buffer> buffer,
                        ConstView view) {
  return Array(
      std::make_shared<ArrayState>(ArrayState{&device, std::move(buffer), std::move(view)}));
}

Array ArrayState::allocate(DeviceState& device, const Shape& shape) {
  auto buffer = device.backend->allocate(checked_size(shape.dims) * itemsize(shape.dtype));
  const void* data = buffer->data();
  return share(device, std::move(buffer), ConstView(data, shape.dtype, shape.dims));
}

Array ArrayState::copy_of(DeviceState& device, const ConstView& values, DType type) {
  Array array = allocate(device, {type, values.shape()});
  copy(*device.backend, values, View(of(array).buffer->data(), type, values.shape()));
  return array;
}

DType Array::dtype() const { return state_->view.dtype(); }
const Dims& Array::shape() const { return state_->view.shape(); }
int Array::ndim() const { return state_->view.ndim(); }
std::int64_t Array::size() const { return state_->view.size(); }
Device Array::device() const { return state_->device->handle(); }
ConstView Array::view() const { return state_->view; }

Array Array::transpose() const {
  return ArrayState::share(*state_->device, state_->buffer, state_->view.transpose());
}

Array Array::transpose(const Dims& axes) const {
  return ArrayState::share(*state_->device, state_->buffer, state_->view.transpose(axes));
}

Array Array::reshape(const Dims& shape) const {
  Dims dims = shape;
  if (auto* open = std::find(dims.begin(), dims.end(), -1); open != dims.end()) {
    *open = 1;
    const int64_t known = checked_size(dims);
    *open = known > 0 ? size() / known : -1;
  }
  if (std::any_of(dims.begin(), dims.end(), [](int64_t extent) { return extent < 0; }) ||
      checked_size(dims) != size()) {
    throw ValueError(concat("reshape: ", shape_of(state_->view), " cannot take the shape ", shape));
  }
  const Array dense = is_row_major(state_->view)
                          ? *this
                          : ArrayState::copy_of(*state_->device, state_->view, dtype());
  return ArrayState::share(*state_->device, dense.state_->buffer,
                           ConstView(dense.state_->view.data(), dtype(), dims));
}

Array Array::astype(DType type) const {
  return type == dtype() ? *this : ArrayState::copy_of(*state_->device, state_->view, type);
}

void Array::copy_to(const View& out) const {
  check_out("copy_to", out, shape());
  copy(*state_->device->backend, state_->view, out);
}

}  // namespace meshmul
