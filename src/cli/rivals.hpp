// Finds the rival libraries, and sets them up for a fair race.
#pragma once

#include <vector>

#include "cli/commands.hpp"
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

/// The user's own kernels, each given as NAME=PATH.
std::vector<Library> start_custom_libraries(const std::vector<std::string>& given);

/// Our own BLAS library, raced as a rival would be. Its process starts when it is first needed.
bench::Kernel own_blas();

void add_rival_options(CLI::App& command, RivalOptions& options, bool& skips_references);

}  // namespace meshmul::cli
