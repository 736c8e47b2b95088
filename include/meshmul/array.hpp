#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "meshmul/device.hpp"
#include "meshmul/view.hpp"

namespace meshmul {

struct ArrayState;

/// An immutable array on a device. Copies of the handle share the memory, and the last frees it.
class MESHMUL_API Array {
 public:
  /// Copies row-major values to the CPU. Throws ValueError unless they fill the shape exactly.
  template <Element T>
    requires(!std::is_same_v<T, bool>)
  Array(const Dims& shape, const std::vector<T>& values)
      : Array(shape, ConstView(values.data(), {static_cast<std::int64_t>(values.size())})) {}

  DType dtype() const;
  const Dims& shape() const;
  int ndim() const;
  std::int64_t size() const;
  Device device() const;

  /// The same memory with its axes reversed, or with axis `axes[i]` as axis i.
  Array transpose() const;
  Array transpose(const Dims& axes) const;
  /// The same values in row-major order, in another shape. One extent may be -1.
  Array reshape(const Dims& shape) const;
  /// Converted: integers wrap, floats saturate into integers, and complex values lose their
  /// imaginary parts.
  Array astype(DType type) const;

  /// The array's own memory, valid while any handle to it lives.
  ConstView view() const;
  /// Copies the values, converted as by `astype`, into host memory of the same shape.
  void copy_to(const View& out) const;
  /// The values in row-major order, converted as by `astype`.
  template <Element T>
    requires(!std::is_same_v<T, bool>)
  std::vector<T> to_vector() const {
    std::vector<T> values(static_cast<std::size_t>(size()));
    copy_to(View(values.data(), shape()));
    return values;
  }

 private:
  friend struct ArrayState;
  explicit Array(std::shared_ptr<const ArrayState> state) : state_(std::move(state)) {}
  Array(const Dims& shape, const ConstView& values);

  std::shared_ptr<const ArrayState> state_;
};

/// What an operation reads: an Array, or a view of host memory, which is read in place.
class Operand {
 public:
  Operand(const Array& array) : array_(&array) {}
  Operand(const ConstView& view) : view_(&view) {}

  /// Exactly one of the two is not null. Like a string_view, an Operand owns nothing.
  const Array* array() const { return array_; }
  const ConstView* view() const { return view_; }

 private:
  const Array* array_ = nullptr;
  const ConstView* view_ = nullptr;
};

/// The values on a device, by default the first of `devices()`. A view is copied; an Array that is
/// there already is returned as it is.
MESHMUL_API Array device_put(Operand values, std::optional<Device> device = std::nullopt);

}  // namespace meshmul
