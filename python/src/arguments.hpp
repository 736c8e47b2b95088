// Turns Python's arguments into the library's. Bad ones throw TypeError or ValueError.
#pragma once

#include <span>

#include "numpy.hpp"

namespace meshmul::python {

/// An Array, or host memory that stays valid while this lives.
class Input {
 public:
  Input() = default;
  /// A Python scalar has no type of its own, and takes one that suits the `others`.
  explicit Input(nb::handle object, std::span<const nb::handle> others = {});

  operator Operand() const { return array_ != nullptr ? Operand(*array_) : Operand(*view_); }
  DType dtype() const { return array_ != nullptr ? array_->dtype() : view_->dtype(); }

 private:
  void hold_numpy_copy(nb::handle values, std::optional<DType> type);

  const Array* array_ = nullptr;
  std::optional<ConstView> view_;
  nb::object owner_;
};

/// The caller's `out`.
class Output {
 public:
  explicit Output(nb::handle object);

  View view() const {
    return {const_cast<void*>(view_->data()), view_->dtype(), view_->shape(), view_->strides()};
  }
  /// Completes the writing, and returns the caller's object.
  nb::object finish() const;

 private:
  nb::handle object_;
  std::optional<ConstView> view_;
  nb::object owner_;
  bool is_copy_ = false;
};

std::int64_t integer_from(nb::handle value, const char* name);

/// An integer, or a sequence of them.
Dims dims_from(nb::handle values, const char* name);
nb::tuple to_tuple(const Dims& dims);

/// The two items of a sequence that must have two.
std::pair<nb::object, nb::object> pair_from(nb::handle values, const char* name);

Options options_from(nb::handle precision, nb::handle preferred_element_type);

/// Runs `work` while other Python threads run.
template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

}  // namespace meshmul::python
