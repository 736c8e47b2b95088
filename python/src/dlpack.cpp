#include "dlpack.hpp"

#include <nanobind/ndarray.h>

namespace meshmul::python {
namespace {

using namespace nb::literals;

nb::dlpack::dtype to_dlpack(DType type) {
  using enum nb::dlpack::dtype_code;
  constexpr nb::dlpack::dtype_code codes[] = {Bool,   Int,   Int,   Int,     Int,
                                              UInt,   UInt,  UInt,  UInt,    Float,
                                              Bfloat, Float, Float, Complex, Complex};
  return {static_cast<std::uint8_t>(codes[static_cast<int>(type)]),
          static_cast<std::uint8_t>(8 * itemsize(type)), 1};
}

DType from_dlpack(nb::dlpack::dtype type) {
  for (int number = 0; number <= static_cast<int>(DType::c128); ++number) {
    if (to_dlpack(static_cast<DType>(number)) == type) return static_cast<DType>(number);
  }
  throw TypeError("meshmul does not support the DLPack type with code " +
                  std::to_string(type.code) + " and " + std::to_string(type.bits) + " bits");
}

nb::object capsule_of(nb::handle source) {
  try {
    return source.attr("__dlpack__")("max_version"_a = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return source.attr("__dlpack__")();
  }
}

template <class Tensor>
Imported take_tensor(nb::handle capsule) {
  auto tensor = std::make_unique<Tensor>();
  if (!nb::try_cast(capsule, *tensor, false)) throw ValueError("the array is read-only");
  if (tensor->device_type() != nb::device::cpu::value)
    throw TypeError("the array is not in host memory");
  const DType type = from_dlpack(tensor->dtype());
  if (reinterpret_cast<std::uintptr_t>(tensor->data()) %
          std::min(itemsize(type), type == DType::c64 ? 4 : 8) !=
      0) {
    throw ValueError("the array is not aligned for its type");
  }
  ConstView view(tensor->data(), type,
                 Dims(tensor->shape_ptr(), tensor->shape_ptr() + tensor->ndim()),
                 Dims(tensor->stride_ptr(), tensor->stride_ptr() + tensor->ndim()));
  return {std::move(view), nb::capsule(tensor.release(), [](void* held) noexcept {
            delete static_cast<Tensor*>(held);
          })};
}

template <class... Options>
nb::object lend(const ConstView& view, nb::handle owner) {
  const std::vector<std::size_t> shape(view.shape().begin(), view.shape().end());
  return nb::cast(nb::ndarray<nb::array_api, Options...>(
                      const_cast<void*>(view.data()), shape.size(), shape.data(), owner,
                      view.strides().data(), to_dlpack(view.dtype()), nb::device::cpu::value),
                  nb::rv_policy::reference);
}

}  // namespace

Imported import_dlpack(nb::handle source, bool writable) {
  // PyTorch negates some tensors with a flag, which its capsules lose.
  if (nb::hasattr(source, "is_neg") && nb::cast<bool>(source.attr("is_neg")())) {
    if (writable) throw ValueError("the tensor is a negated view");
    return import_dlpack(source.attr("resolve_neg")(), false);
  }
  const nb::object capsule = capsule_of(source);
  return writable ? take_tensor<nb::ndarray<>>(capsule) : take_tensor<nb::ndarray<nb::ro>>(capsule);
}

nb::object export_dlpack(const ConstView& view, nb::handle owner, nb::handle max_version,
                         bool read_only) {
  const bool is_versioned = !max_version.is_none() && nb::cast<int>(max_version[0]) >= 1;
  const nb::object lender =
      read_only && is_versioned ? lend<nb::ro>(view, owner) : lend<>(view, owner);
  return lender.attr("__dlpack__")("max_version"_a = max_version);
}

}  // namespace meshmul::python
