// Arrays in and out through DLPack.
#pragma once

#include "numpy.hpp"

namespace meshmul::python {

struct Imported {
  ConstView view;
  nb::object owner;
};

/// Borrows the host memory of an object that has `__dlpack__`.
Imported import_dlpack(nb::handle source, bool writable);

/// A capsule over the view, which keeps `owner` alive. Only a versioned one can say `read_only`.
nb::object export_dlpack(const ConstView& view, nb::handle owner, nb::handle max_version,
                         bool read_only);

}  // namespace meshmul::python
