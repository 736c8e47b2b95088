// Finds the rival libraries, and sets them up for a fair race.
#pragma once

#include <vector>

#include "cli/worker.hpp"

namespace meshmul::cli {

struct RivalOptions {
  /// NAME=PATH. Without any, the well-known libraries are looked for on the system.
  std::vector<std::string> given;
  /// Leaves alone the variables that hold a rival to narrower instructions.
  bool keep_environment = false;
};

/// Each rival has as many threads as we do. Warns about one whose kernel is narrower than ours.
std::vector<Library> start_rivals(const RivalOptions& options);

/// Our own BLAS library, raced as a rival would be.
Library start_own_blas();

}  // namespace meshmul::cli
