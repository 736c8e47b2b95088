#include <nanobind/operators.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "bindings.hpp"

namespace meshmul::python {

using namespace nb::literals;

void add_devices(nb::module_& module) {
  const auto label = [](const Device& device) {
    return device.platform() + ":" + std::to_string(device.id());
  };
  nb::class_<Device>(module, "Device", "Somewhere that arrays live and products run.")
      .def_prop_ro("id", &Device::id, "Counts from 0 within the platform.")
      .def_prop_ro("platform", &Device::platform, "Such as 'cpu'.")
      .def_prop_ro("device_kind", &Device::device_kind, "The hardware's name.")
      .def(
          "__eq__", [](const Device& x, const Device& y) { return x == y; }, nb::is_operator())
      .def("__hash__", [](const Device& device) { return device.id(); })
      .def("__repr__", label);

  module.def(
      "devices",
      [](const std::optional<std::string>& platform) { return devices(platform.value_or("")); },
      "platform"_a = nb::none(), "The devices of a platform, or of the best platform present.");
  module.def("get_num_threads", get_num_threads, "The most threads that one product uses.");
  module.def("set_num_threads", set_num_threads, "count"_a,
             "Sets the most threads that one product uses, from 1 to 1,024.");
}

}  // namespace meshmul::python
