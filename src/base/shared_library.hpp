// A library that is opened at run time, so that one binary starts without it.
#pragma once

#include <string>
#include <vector>

namespace meshmul {

/// Stays loaded for the rest of the program.
class SharedLibrary {
 public:
  /// Opens the path in the environment `variable` if that is set, and else the first of `files`
  /// that loads. Throws ValueError if none does, or if the variable is "none".
  SharedLibrary(const char* variable, const std::vector<std::string>& files);

  /// Throws ValueError if the library lacks it.
  void* address_of(const char* name) const;

 private:
  std::string file_;
  void* handle_ = nullptr;
};

/// Gives a name as it is after macros, which is how headers select a function's version.
#define MESHMUL_SYMBOL(name) MESHMUL_QUOTE(name)
#define MESHMUL_QUOTE(name) #name

/// A member with the type and name of a function from a header, found in the member `library`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MESHMUL_IMPORT(name) \
  decltype(&::name) name =   \
      reinterpret_cast<decltype(&::name)>(library.address_of(MESHMUL_SYMBOL(name)))
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace meshmul
