// The seam between the library and a platform. A back end implements these four classes.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "contraction/contraction.hpp"

namespace meshmul::backend {

/// One way to run a contraction. Only the device that made it knows what the names mean.
struct Config {
  std::string kernel;
  std::map<std::string, int64_t> parameters;

  friend bool operator==(const Config&, const Config&) = default;
};

/// Prints as "kernel name=value ...".
std::ostream& operator<<(std::ostream& out, const Config& config);

/// Memory on a device, given back when destroyed.
class Buffer {
 public:
  virtual ~Buffer() = default;
  /// An address on the device, aligned to 64 bytes.
  virtual void* data() const = 0;
};

/// Device addresses of each array's element (0, ..., 0). Only a contraction uses `b`.
struct Arguments {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  Scaling scaling = {};
  const void* const* extras = nullptr;
};

/// An operation prepared for a device. It never changes, so many threads may launch it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Runs after the device's earlier launches, and may return before it has finished.
  virtual void launch(const Arguments& arguments) const = 0;
  virtual Config config() const = 0;
};

/// A point in a device's order of launches.
class Event {
 public:
  virtual ~Event() = default;
  /// Waits until the device has reached this point, and gives its own clock's reading there.
  virtual double wait_for_seconds() const = 0;
};

struct Description {
  std::string platform;      ///< "cpu"
  std::string kind;          ///< the hardware's name
  std::string kernels = {};  ///< whatever else decides whether a tuned config carries over
};

class Device {
 public:
  virtual ~Device() = default;

  virtual Description describe() const = 0;

  /// Uninitialised memory. Throws MemoryError.
  virtual std::shared_ptr<Buffer> allocate(size_t bytes) = 0;
  /// Copies between the host and the device, in launch order, and waits for the copy.
  virtual void upload(void* to, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* from, size_t bytes) = 0;

  /// Copies from another device, after the earlier launches of both.
  virtual void receive(void* to, Device& sender, const void* from, size_t bytes) = 0;
  /// Sets bytes to zero, in launch order.
  virtual void clear(void* data, size_t bytes) = 0;

  /// Every way to run the contraction, the best guess first. Never empty.
  virtual std::vector<Config> candidates(const Contraction& contraction) const = 0;
  /// Prepares the best guess.
  virtual std::unique_ptr<Kernel> prepare(const Contraction& contraction) = 0;
  /// Prepares a given config. Throws ValueError if its kernel cannot run the contraction.
  virtual std::unique_ptr<Kernel> prepare(const Contraction& contraction, const Config& config) = 0;
  virtual std::unique_ptr<Kernel> prepare(const Map& map) = 0;
  virtual std::unique_ptr<Kernel> prepare(const Reduce& reduce) = 0;
  std::unique_ptr<Kernel> prepare_any(const DeviceOperation& operation) {
    return std::visit([this](const auto& chosen) { return prepare(chosen); }, operation);
  }

  /// The tiling in which kernels read a right operand of `depth` rows without packing it.
  virtual std::vector<Dims> weight_tiling(DType lhs, DType rhs, DType result,
                                          int64_t depth) const = 0;

  virtual std::unique_ptr<Event> record() = 0;
};

}  // namespace meshmul::backend
