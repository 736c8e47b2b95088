#include "io/cache_entries.hpp"

#include <charconv>
#include <cstdlib>

#include "io/files.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

constexpr std::int64_t max_entry_bytes = 64 << 20;

std::filesystem::path path_of(const CacheEntry& entry) {
  const std::filesystem::path folder = cache_folder();
  return folder.empty() ? folder : folder / entry.kind / (digest(entry.heading) + entry.extension);
}

}  // namespace

std::string digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  char digits[16];
  return {digits, std::to_chars(digits, std::end(digits), hash, 16).ptr};
}

std::filesystem::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair("MESHMUL_CACHE_DIR", ""), std::pair("XDG_CACHE_HOME", "meshmul"),
        std::pair("HOME", ".cache/meshmul")}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return std::filesystem::path(value) / below;
  }
  return {};
}

std::optional<std::string> CacheEntry::load() const {
  const std::filesystem::path path = path_of(*this);
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) return std::nullopt;
  std::string text;
  try {
    text = read_text(path, max_entry_bytes);
  } catch (const ValueError&) {
    return std::nullopt;
  }
  if (!text.starts_with(heading) || text.size() < heading.size() + 2) return std::nullopt;
  const size_t end = text.rfind('\n', text.size() - 2);
  if (end == std::string::npos || end < heading.size() ||
      text.substr(end + 1) != digest(std::string_view(text).substr(0, end + 1)) + '\n')
    return std::nullopt;
  return text.substr(heading.size(), end - heading.size());
}

void CacheEntry::store(const std::optional<std::string>& body) const {
  const std::filesystem::path path = path_of(*this);
  std::error_code ignored;  // a missing folder is reported by the write
  if (!body) {
    std::filesystem::remove(path, ignored);
    return;
  }
  if (path.empty()) throw ValueError("there is no folder for the cache; set MESHMUL_CACHE_DIR");
  std::filesystem::create_directories(path.parent_path(), ignored);
  const std::string text = heading + *body + '\n';
  write_file(path, {text, digest(text), "\n"});
}

}  // namespace meshmul
