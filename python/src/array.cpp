#include <nanobind/stl/optional.h>

#include "arguments.hpp"
#include "bindings.hpp"
#include "dlpack.hpp"

namespace meshmul::python {
namespace {

using namespace nb::literals;
using Self = nb::handle_t<Array>;

const Array& array_of(Self self) { return nb::cast<const Array&>(self); }

nb::object as_numpy(Self self) { return numpy_over(array_of(self).view(), self); }

Array put(nb::handle values, std::optional<Device> device) {
  const Input input(values);
  return without_gil([&] { return device_put(input, device); });
}

/// f(2, 3) and f((2, 3)) mean the same.
Dims spread_dims(const nb::args& values, const char* name) {
  return dims_from(values.size() == 1 ? nb::handle(values[0]) : nb::handle(values), name);
}

nb::object to_numpy(Self self, nb::handle dtype, std::optional<bool> copy) {
  return nb::module_::import_("numpy").attr(copy.value_or(false) ? "array" : "asarray")(
      as_numpy(self), dtype);
}

nb::object to_dlpack(Self self, nb::handle /*stream*/, nb::handle max_version, nb::handle device,
                     std::optional<bool> copy) {
  if (!device.is_none() && !device.equal(self.attr("__dlpack_device__")()))
    throw nb::buffer_error("the array is on the CPU");
  if (!copy.value_or(false)) return export_dlpack(array_of(self).view(), self, max_version, true);
  const nb::object fresh = nb::cast(device_put(array_of(self).view()));
  return export_dlpack(array_of(fresh).view(), fresh, max_version, false);
}

nb::str represent(Self self) {
  const nb::object text = nb::module_::import_("numpy").attr("array2string")(
      as_numpy(self), "separator"_a = ", ", "prefix"_a = "Array(");
  const Array& array = array_of(self);
  const bool shows_shape = array.size() == 0 || nb::cast<bool>(text.attr("__contains__")("..."));
  return nb::str("Array({}, {}dtype={})")
      .format(text,
              shows_shape ? nb::str("shape={}, ").format(to_tuple(array.shape())) : nb::str(""),
              numpy_dtype(array.dtype()));
}

}  // namespace

void add_array(nb::module_& module) {
  nb::class_<Array> type(module, "Array",
                         "An immutable array on a device. `device_put` and the products make them.",
                         nb::is_weak_referenceable());
  type.def_prop_ro("shape", [](const Array& array) { return to_tuple(array.shape()); })
      .def_prop_ro("dtype", [](const Array& array) { return numpy_dtype(array.dtype()); })
      .def_prop_ro("ndim", &Array::ndim)
      .def_prop_ro("size", &Array::size)
      .def_prop_ro("device", &Array::device)
      .def_prop_ro(
          "T", [](const Array& array) { return array.transpose(); },
          "The array with its axes reversed.")
      .def(
          "transpose",
          [](const Array& array, const nb::args& axes) {
            return axes.size() == 0 || axes[0].is_none()
                       ? array.transpose()
                       : array.transpose(spread_dims(axes, "transpose"));
          },
          "The array with its axes reversed, or with axis `axes[i]` as axis i.")
      .def(
          "reshape",
          [](const Array& array, const nb::args& shape) {
            const Dims dims = spread_dims(shape, "reshape");
            return without_gil([&] { return array.reshape(dims); });
          },
          "The same values in row-major order, in another shape. One extent may be -1.")
      .def(
          "astype",
          [](const Array& array, nb::handle dtype) {
            const DType converted = dtype_from(dtype);
            return without_gil([&] { return array.astype(converted); });
          },
          "dtype"_a, "Converts: integers wrap, and floats saturate into integers.")
      .def(
          "block_until_ready", [](Self self) { return nb::borrow(self); },
          "Waits until the values exist, and returns the array.")
      .def(
          "__getitem__",
          [](Self self, nb::handle index) {
            return put(as_numpy(self)[index], array_of(self).device());
          },
          "index"_a.none())
      .def("__iter__",
           [](Self self) {
             nb::len(self);  // an array with no axes refuses
             return nb::steal(PySeqIter_New(self.ptr()));
           })
      .def("__array__", to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Array&) { return nb::make_tuple(1, 0); })
      .def("__reduce__",
           [](Self self) {
             return nb::make_tuple(nb::module_::import_("meshmul").attr("_restore_array"),
                                   nb::make_tuple(as_numpy(self)));
           })
      .def("__repr__", represent);
  for (const char* name : {"item", "tolist", "__len__", "__bool__", "__int__", "__float__",
                           "__complex__", "__str__"}) {
    type.def(name, [name](Self self) { return as_numpy(self).attr(name)(); }, "As NumPy's.");
  }
  // Comparing identities would be silently wrong.
  for (const char* name :
       {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__format__"}) {
    type.def(
        name,
        [name](Self self, nb::handle other) {
          return as_numpy(self).attr(name)(nb::isinstance<Array>(other) ? as_numpy(other)
                                                                        : nb::borrow(other));
        },
        "other"_a.none());
  }
  type.attr("__hash__") = nb::none();
  type.attr("__array_priority__") = 100;  // NumPy's operators then leave mixed operands to ours

  module.def("device_put", put, "x"_a, "target"_a = nb::none(),
             "Copies an array to a device, by default the first of `devices()`.");
}

}  // namespace meshmul::python
