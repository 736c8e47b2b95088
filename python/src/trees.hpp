// Nested tuples, lists and dicts, as their leaves and a hashable structure. None has no leaves.
#pragma once

#include "numpy.hpp"

namespace meshmul::python {

/// Returns (leaves, structure). A plain dict's leaves are in the order of its sorted keys.
nb::tuple flatten(nb::handle tree);

nb::object unflatten(const nb::tuple& structure, const nb::list& leaves);

}  // namespace meshmul::python
