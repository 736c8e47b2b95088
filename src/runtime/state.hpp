// What the public handles point to.
#pragma once

#include "contraction/steps.hpp"
#include "device/device.hpp"
#include "meshmul/array.hpp"

namespace meshmul {

struct DeviceState {
  int id;
  std::unique_ptr<backend::Device> backend;

  Device handle() { return Device(this); }
  static DeviceState& of(const Device& device) { return *device.state_; }
};

struct ArrayState {
  DeviceState* device;
  std::shared_ptr<backend::Buffer> buffer;
  ConstView view;

  static const ArrayState& of(const Array& array) { return *array.state_; }
  static Array share(DeviceState& device, std::shared_ptr<backend::Buffer> buffer, ConstView view);
  /// A row-major array, which the caller must fill before anyone else sees it.
  static Array allocate(DeviceState& device, const Shape& shape);
  /// A row-major copy of host memory, converted to `type`.
  static Array copy_of(DeviceState& device, const ConstView& values, DType type);
};

inline const ConstView& view_of(Operand operand) {
  return operand.view() != nullptr ? *operand.view() : ArrayState::of(*operand.array()).view;
}

inline Strided strided(const ConstView& view) {
  return {view.dtype(), view.shape(), view.strides()};
}

/// Throws ValueError unless `out` has these extents, and an address of its own for each element.
void check_out(std::string_view operation, const ConstView& out, const Dims& dims);

}  // namespace meshmul
