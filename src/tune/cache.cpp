#include "tune/cache.hpp"

#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cstdlib>

#include "base/text.hpp"
#include "io/files.hpp"
#include "meshmul/error.hpp"

namespace meshmul::tune {
namespace {

// An entry is five lines: this one, the device, the contraction, the config, and a checksum.
constexpr std::string_view format_line = "meshmul tuning 1\n";

std::atomic<int64_t> stores = 0;

/// FNV-1a, in hexadecimal.
std::string digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  char digits[16];
  return {digits, std::to_chars(digits, std::end(digits), hash, 16).ptr};
}

/// The lines before the config. An epilogue changes only the store, so it shares the entry.
std::string heading(const backend::Device& device, const Contraction& contraction) {
  const backend::Description description = device.describe();
  return std::string(format_line) + description.platform + "; " + description.kind + "; " +
         description.kernels + '\n' + to_text(contraction) + '\n';
}

std::filesystem::path path_for(const std::string& heading) {
  const std::filesystem::path folder = cache_folder();
  return folder.empty() ? folder : folder / "tuning" / (digest(heading) + ".txt");
}

std::optional<backend::Config> parse_config(const std::string& line) {
  std::istringstream words(line);
  backend::Config config;
  words >> config.kernel;
  for (std::string name; std::getline(words >> std::ws, name, '=');) {
    if (!(words >> config.parameters[name])) return std::nullopt;
  }
  return config;
}

}  // namespace

std::filesystem::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair("MESHMUL_CACHE_DIR", ""), std::pair("XDG_CACHE_HOME", "meshmul"),
        std::pair("HOME", ".cache/meshmul")}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return std::filesystem::path(value) / below;
  }
  return {};
}

std::optional<backend::Config> load(const backend::Device& device, const Contraction& contraction) {
  std::error_code error;
  if (!std::filesystem::exists(cache_folder() / "tuning", error)) return std::nullopt;
  const std::string start = heading(device, contraction);
  const std::filesystem::path path = path_for(start);
  if (!std::filesystem::is_regular_file(path, error)) return std::nullopt;
  std::string text;
  try {
    text = read_text(path, 1 << 20);
  } catch (const ValueError&) {
    return std::nullopt;
  }
  const size_t end = text.find('\n', start.size());
  if (!text.starts_with(start) || end == std::string::npos ||
      text.substr(end + 1) != digest(text.substr(0, end + 1)) + '\n')
    return std::nullopt;
  return parse_config(text.substr(start.size(), end - start.size()));
}

void store(const backend::Device& device, const Contraction& contraction,
           const std::optional<backend::Config>& config) {
  const std::string start = heading(device, contraction);
  const std::filesystem::path path = path_for(start);
  std::error_code ignored;  // a missing folder is reported by the write
  if (!config) {
    std::filesystem::remove(path, ignored);
  } else {
    if (path.empty())
      throw ValueError("there is no folder for the tuning cache; set MESHMUL_CACHE_DIR");
    std::filesystem::create_directories(path.parent_path(), ignored);
    const std::string text = concat(start, *config, '\n');
    write_file(path, {text, digest(text), "\n"});
  }
  ++stores;
}

int64_t generation() { return stores.load(std::memory_order_relaxed); }

std::unique_ptr<backend::Kernel> prepare(backend::Device& device,
                                         const DeviceOperation& operation) {
  const auto* product = std::get_if<Contraction>(&operation);
  const bool is_tunable =
      product != nullptr && product->block_m == 0 && product->block_n == 0 && product->block_k == 0;
  if (const auto config = is_tunable ? load(device, *product) : std::nullopt) {
    try {
      return device.prepare(*product, *config);
    } catch (const ValueError&) {
      return device.prepare_any(operation);  // this build lacks that kernel
    }
  }
  return device.prepare_any(operation);
}

}  // namespace meshmul::tune
