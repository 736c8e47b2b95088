#include "arguments.hpp"

#include <nanobind/stl/string.h>

#include "dlpack.hpp"

namespace meshmul::python {
namespace {

std::string type_name_of(nb::handle object) { return nb::inst_name(object).c_str(); }

bool is_weak(nb::handle object) {
  return PyLong_CheckExact(object.ptr()) || PyFloat_CheckExact(object.ptr()) ||
         PyComplex_CheckExact(object.ptr());
}

/// As in JAX: a scalar raises the kind of the others' type if it must, and never its width.
DType weak_type(nb::handle scalar, std::span<const nb::handle> others) {
  DType type = DType::boolean;
  for (const nb::handle other : others) {
    if (!is_weak(other)) type = promote_types(type, Input(other).dtype());
  }
  const bool is_inexact = type >= DType::f16;
  if (PyComplex_Check(scalar.ptr()))
    return is_inexact ? promote_types(type, DType::c64) : DType::c128;
  if (PyFloat_Check(scalar.ptr())) return is_inexact ? type : DType::f64;
  return type == DType::boolean ? DType::i64 : type;
}

std::string message_of(const nb::python_error& error) { return nb::str(error.value()).c_str(); }

}  // namespace

Input::Input(nb::handle object, std::span<const nb::handle> others) {
  if (is_numpy_array(object)) {
    view_ = view_of_numpy(object);
    if (!view_) hold_numpy_copy(object, std::nullopt);
  } else if (nb::isinstance<Array>(object)) {
    array_ = &nb::cast<const Array&>(object);
  } else if (nb::hasattr(object, "__dlpack__")) {
    try {
      Imported imported = import_dlpack(object, false);
      view_ = std::move(imported.view);
      owner_ = std::move(imported.owner);
    } catch (const std::exception&) {
      // An array that cannot lend its memory, such as a sharded one, may still give a copy.
      if (!nb::hasattr(object, "__array__")) throw;
      hold_numpy_copy(object, std::nullopt);
    }
  } else {
    hold_numpy_copy(object,
                    is_weak(object) ? std::optional(weak_type(object, others)) : std::nullopt);
  }
}

void Input::hold_numpy_copy(nb::handle values, std::optional<DType> type) {
  try {
    owner_ = native_numpy_copy(values, type);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_OverflowError)) throw ValueError(message_of(error));
    if (!error.matches(PyExc_RuntimeError)) throw;
    throw TypeError("cannot read a " + type_name_of(values) + ": " + message_of(error));
  }
  view_ = view_of_numpy(owner_);
}

Output::Output(nb::handle object) : object_(object) {
  if (is_numpy_array(object)) {
    if (!is_writable_numpy_array(object)) throw ValueError("out is read-only");
    view_ = view_of_numpy(object);
    if (view_) return;
    is_copy_ = true;
    owner_ = native_numpy_copy(object);
    view_ = view_of_numpy(owner_);
    return;
  }
  // JAX's arrays are immutable too, although their capsules do not say so.
  if (nb::isinstance<Array>(object) || !nb::hasattr(object, "__dlpack__") ||
      type_name_of(object).starts_with("jax")) {
    throw TypeError("out must be a writable host array, such as NumPy's, not a " +
                    type_name_of(object));
  }
  try {
    Imported imported = import_dlpack(object, true);
    view_ = std::move(imported.view);
    owner_ = std::move(imported.owner);
  } catch (const nb::python_error& error) {
    throw TypeError("out cannot be written: " + message_of(error));
  }
}

nb::object Output::finish() const {
  if (is_copy_) object_[nb::ellipsis()] = owner_;
  return nb::borrow(object_);
}

std::int64_t integer_from(nb::handle value, const char* name) {
  if (PyIndex_Check(value.ptr()) == 0)
    throw TypeError(std::string(name) + " takes integers, not " + type_name_of(value));
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), PyExc_ValueError);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return number;
}

Dims dims_from(nb::handle values, const char* name) {
  if (PySequence_Check(values.ptr()) == 0) return {integer_from(values, name)};
  Dims dims;
  for (const nb::handle value : values) {
    if (dims.size() == max_rank)
      throw ValueError(std::string(name) + " has more than " + std::to_string(max_rank) + " axes");
    dims.push_back(integer_from(value, name));
  }
  return dims;
}

nb::tuple to_tuple(const Dims& dims) {
  nb::list values;
  for (const std::int64_t value : dims) values.append(value);
  return nb::tuple(values);
}

std::pair<nb::object, nb::object> pair_from(nb::handle values, const char* name) {
  if (PySequence_Check(values.ptr()) == 0)
    throw TypeError(std::string(name) + " must be a pair, not " + type_name_of(values));
  if (nb::len(values) != 2)
    throw ValueError(std::string(name) + " must be a pair, but its length is " +
                     std::to_string(nb::len(values)));
  return {values[0], values[1]};
}

Options options_from(nb::handle precision, nb::handle preferred_element_type) {
  Options options;
  if (!precision.is_none()) {
    // The members of jax.lax.Precision have our names, in capitals.
    const nb::object name = nb::hasattr(precision, "name") ? precision.attr("name").attr("lower")()
                                                           : nb::borrow(precision);
    if (!nb::isinstance<nb::str>(name))
      throw TypeError("precision must be a string or None, not " + type_name_of(precision));
    options.precision = parse_precision(nb::cast<std::string>(name));
  }
  if (!preferred_element_type.is_none())
    options.preferred_element_type = dtype_from(preferred_element_type);
  return options;
}

}  // namespace meshmul::python
