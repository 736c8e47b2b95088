#include "cli/rivals.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "base/text.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::cli {
namespace {

Environment with_our_threads() {
  Environment environment;
  for (const char* prefix : {"OMP", "OPENBLAS", "BLIS", "MKL", "MESHMUL"}) {
    environment[fmt::format("{}_NUM_THREADS", prefix)] = std::to_string(get_num_threads());
  }
  return environment;
}

void lift_handicaps(Environment& environment) {
  for (const char* name : {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ONEDNN_MAX_CPU_ISA",
                           "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"}) {
    if (const char* value = std::getenv(name)) {
      fmt::print(stderr,
                 "note: the rivals run without {}={}, which could slow them; --keep-environment "
                 "keeps it\n",
                 name, value);
      environment[name] = std::nullopt;
    }
  }
}

bool is_below_cpu(const LibraryIdentity& identity) {
  const auto width = [](const std::string& isa) {
    return isa == "avx512" ? 2 : isa == "portable" ? 0 : 1;
  };
  return !identity.isa.empty() && width(identity.isa) < width(cpu_info().best_isa);
}

Library start_rival(const std::string& name, const std::string& path, Environment environment) {
  const bench::Kernel names = {name, "blas", "reference", {}};
  Library library = start_library(names, path, environment);
  // BLIS chooses by CPU model, and runs plain C on one that it does not know.
  const std::string isa = cpu_info().best_isa;
  if (library.identity.version.starts_with("BLIS") && is_below_cpu(library.identity) &&
      isa.starts_with("avx") && std::getenv("BLIS_ARCH_TYPE") == nullptr) {
    environment["BLIS_ARCH_TYPE"] = isa == "avx512" ? "skx" : "haswell";
    try {
      library = start_library(names, path, environment);
    } catch (const Error& error) {
      fmt::print(stderr, "note: {} does not take BLIS_ARCH_TYPE: {}\n", name, error.what());
    }
  }
  if (is_below_cpu(library.identity)) {
    fmt::print(stderr,
               "warning: {} runs its {} kernel, below this CPU's {}; a race against it flatters "
               "the others\n",
               name, library.identity.kernel, isa);
  }
  return library;
}

std::vector<Library> start_system_rivals(const Environment& environment) {
  const std::pair<const char*, std::vector<const char*>> known[] = {
      {"openblas", {"libopenblas.so.0"}},
      {"onednn", {"libdnnl.so.3", "libdnnl.so.2"}},
      {"blis", {"libblis.so.4"}},
      {"mkl", {"libmkl_rt.so.3", "libmkl_rt.so.2", "libmkl_rt.so"}}};
  std::vector<Library> found;
  for (const auto& [name, files] : known) {
    for (const char* file : files) {
      try {
        found.push_back(start_rival(name, file, environment));
        break;
      } catch (const Error&) {
        continue;  // not installed
      }
    }
  }
  if (found.empty())
    fmt::print(stderr, "note: no rival library was found; name one with --blas NAME=PATH\n");
  return found;
}

}  // namespace

std::vector<Library> start_rivals(const RivalOptions& options) {
  Environment environment = with_our_threads();
  if (!options.keep_environment) lift_handicaps(environment);
  if (options.given.empty()) return start_system_rivals(environment);
  std::vector<Library> rivals;
  for (const std::string& text : options.given) {
    const size_t equals = text.find('=');
    if (equals == 0 || equals == std::string::npos || equals + 1 == text.size()) {
      throw ValueError(concat("--blas takes NAME=PATH, not ", in_quotes(text)));
    }
    const std::string path = text.substr(equals + 1);
    try {
      rivals.push_back(start_rival(
          text.substr(0, equals),
          std::filesystem::exists(path) ? std::filesystem::absolute(path).string() : path,
          environment));
    } catch (const Error& error) {
      throw ValueError(fmt::format("--blas {}: {}", text, error.what()));
    }
  }
  return rivals;
}

Library start_own_blas() {
  Dl_info engine{};
  dladdr(version().data(), &engine);
  const auto path = std::filesystem::path(engine.dli_fname).replace_filename("libmeshmul_blas.so");
  return start_library({"meshmul_blas", "cblas", "meshmul", {}}, path, with_our_threads());
}

}  // namespace meshmul::cli
