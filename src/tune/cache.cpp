#include "tune/cache.hpp"

#include <atomic>

#include "base/text.hpp"
#include "io/cache_entries.hpp"
#include "meshmul/error.hpp"

namespace meshmul::tune {
namespace {

std::atomic<int64_t> stores = 0;

/// An epilogue changes only the store, so it shares the entry.
CacheEntry entry_for(const backend::Device& device, const Contraction& contraction) {
  return {"tuning",
          concat("meshmul tuning 1\n", device.describe(), '\n', to_text(contraction), '\n')};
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

std::optional<backend::Config> load(const backend::Device& device, const Contraction& contraction) {
  if (std::error_code error; !std::filesystem::exists(cache_folder() / "tuning", error))
    return std::nullopt;
  const std::optional<std::string> line = entry_for(device, contraction).load();
  return line ? parse_config(*line) : std::nullopt;
}

void store(const backend::Device& device, const Contraction& contraction,
           const std::optional<backend::Config>& config) {
  entry_for(device, contraction).store(config ? std::optional(concat(*config)) : std::nullopt);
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
