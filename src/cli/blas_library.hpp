// A library that has gemm routines, loaded at run time.
#pragma once

#include <string>

#include "meshmul/bench.hpp"

namespace meshmul::cli {

struct LibraryIdentity {
  std::string version = "unknown version";
  std::string kernel = "unknown";
  /// The instructions that its kernel uses, as in MESHMUL_ISA; empty if unknown.
  std::string isa;
};

class BlasLibrary {
 public:
  /// Throws ValueError if the file does not load, or has no gemm routine.
  explicit BlasLibrary(const std::string& path);

  LibraryIdentity identify() const;

  /// See `bench::Prepare`. A batch is a loop of calls.
  std::function<void()> prepare(const bench::Problem& problem, const bench::Arrays& arrays) const;

 private:
  template <class Function>
  Function* find(const std::string& name) const;

  template <class T>
  std::function<void(const T*, const T*, T*)> gemm(char letter,
                                                   const bench::Problem& problem) const;

  void* handle_;
};

}  // namespace meshmul::cli
