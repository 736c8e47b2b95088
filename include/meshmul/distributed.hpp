// Meshes that span processes, on MPI. Every rank runs the same program, on the same host values.
#pragma once

#include <cstdint>

#include "meshmul/array.hpp"

namespace meshmul::distributed {

struct Settings {
  /// The ranks, as `MPI_Comm_c2f` gives them. Without it, MPI_COMM_WORLD.
  std::optional<std::int64_t> communicator = std::nullopt;
  /// Whose devices are shared, beside the CPU's. Without it, that of `devices()`.
  std::string platform = {};
};

/// Joins the other ranks, after which `devices()` lists the devices of them all. It starts MPI, and
/// ends it at exit, unless the program has started it. Throws ValueError if MPI is missing, or if
/// this has been called before.
MESHMUL_API void initialize(const Settings& settings = {});
MESHMUL_API bool is_initialized();

/// This rank, and how many there are. Before `initialize`, 0 and 1.
MESHMUL_API int process_index();
MESHMUL_API int process_count();

/// Those of `devices(platform)` that this rank holds.
MESHMUL_API std::vector<Device> local_devices(std::string_view platform = {});

/// The whole array, on this rank's CPU. Every rank calls it.
MESHMUL_API Array gather(const Array& array);
/// Each rank's number, in order.
MESHMUL_API std::vector<double> gather(double number);

/// Ends every rank at once, with a message.
[[noreturn]] MESHMUL_API void abort(const std::string& cause);

}  // namespace meshmul::distributed
