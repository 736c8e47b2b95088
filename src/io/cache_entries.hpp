// What is kept on disk between runs. Each entry is a file of its own, written by rename, so writers
// never conflict. It holds a heading, a body, and a line with the checksum of both.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace meshmul {

/// FNV-1a, in hexadecimal.
std::string digest(std::string_view text);

/// MESHMUL_CACHE_DIR, else $XDG_CACHE_HOME/meshmul, else ~/.cache/meshmul; or empty.
std::filesystem::path cache_folder();

struct CacheEntry {
  std::string kind;  ///< its folder
  /// Starts with the format's version, and names all that the body depends on.
  std::string heading;
  std::string extension = ".txt";

  /// The body; or nothing, if the entry is absent, damaged, or has another heading.
  std::optional<std::string> load() const;
  /// With no body, removes the entry. Throws ValueError if it cannot be written.
  void store(const std::optional<std::string>& body) const;
};

}  // namespace meshmul
