// Exchanges CUDA memory with other libraries. A stream is a cudaStream_t, as a number. Each
// function throws ValueError for a device that is not CUDA's.
#pragma once

#include <cstdint>

#include "meshmul/array.hpp"

namespace meshmul::interop {

/// CUDA's own number for the device.
MESHMUL_API int ordinal_of(const Device& device);

/// The stream on which all of meshmul's work on the device runs.
MESHMUL_API std::uintptr_t stream_of(const Device& device);

/// An uncommitted copy of values whose addresses are the device's. `stream_of(device)` must already
/// wait for whatever writes them. They are done with on return.
MESHMUL_API Array copy_from_device(const ConstView& values, const Device& device);

struct Loan {
  ConstView values;  ///< with the device's addresses
  /// Keeps the memory alive and unchanged. Letting go waits for the device's work in every stream.
  std::shared_ptr<const void> owner;
};

/// The memory of an array on one device; or of an untiled copy, if it is tiled. `stream`'s later
/// work waits for the values.
MESHMUL_API Loan lend(const Array& array, std::optional<std::uintptr_t> stream);

}  // namespace meshmul::interop
