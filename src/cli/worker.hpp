// Each library runs in a process of its own, which is stopped while another is timed: idle BLAS
// threads spin, and would take a core from the next kernel.
#pragma once

#include <map>
#include <optional>

#include "cli/blas_library.hpp"

namespace meshmul::cli {

/// `meshmul --serve-library PATH` is the worker's command line.
inline constexpr std::string_view worker_argument = "--serve-library";

/// The worker's main function.
int serve_library(const std::string& path);

/// Variables to set, or with no value to unset.
using Environment = std::map<std::string, std::optional<std::string>>;

struct Library {
  bench::Kernel kernel;
  LibraryIdentity identity;
};

/// Starts a worker, which lives as long as the kernel. Throws ValueError if the library does not
/// load. If the worker dies, that is the kernel's failure, and the next problem gets a new one.
Library start_library(bench::Kernel names, const std::string& path, const Environment& environment);

}  // namespace meshmul::cli
