// Each file of bindings adds its names to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace meshmul::python {

void add_devices(nanobind::module_& module);
void add_array(nanobind::module_& module);
void add_products(nanobind::module_& module);

}  // namespace meshmul::python
