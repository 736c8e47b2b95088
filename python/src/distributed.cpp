// The functions behind `meshmul.distributed`.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "bindings.hpp"

namespace meshmul::python {

void add_distributed(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "_initialize",
      [](std::optional<std::int64_t> communicator, const std::string& platform) {
        without_gil([&] { distributed::initialize({communicator, platform}); });
      },
      "communicator"_a.none(), "platform"_a);
  module.def("_is_initialized", distributed::is_initialized);
  module.def("_process_index", distributed::process_index);
  module.def("_process_count", distributed::process_count);
  module.def("_local_devices", distributed::local_devices, "platform"_a);
  module.def(
      "_gather",
      [](nb::handle values) {
        const Array array = as_array(Input(values));
        return without_gil([&] { return distributed::gather(array); });
      },
      "x"_a);
  module.def("_abort", distributed::abort, "cause"_a);
}

}  // namespace meshmul::python
