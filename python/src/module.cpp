#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "numpy.hpp"

namespace meshmul::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const MemoryError& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace
}  // namespace meshmul::python

NB_MODULE(_core, module) {
  using namespace meshmul::python;
  import_numpy();
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("__version__") = meshmul::version();
  add_devices(module);
  add_array(module);
  add_products(module);
}
