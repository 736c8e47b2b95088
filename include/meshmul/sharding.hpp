// How an array is split over devices.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "meshmul/device.hpp"
#include "meshmul/layout.hpp"

namespace meshmul {

inline constexpr int max_mesh_axes = 8;

/// Distinct devices of one platform, in a row-major grid with named axes. A cheap handle.
class MESHMUL_API Mesh {
 public:
  /// Throws ValueError unless the devices fill the shape, and each axis has a name of its own.
  Mesh(std::vector<Device> devices, Dims shape, std::vector<std::string> axis_names);

  const std::vector<Device>& devices() const;
  const Dims& shape() const;
  const std::vector<std::string>& axis_names() const;
  int size() const { return static_cast<int>(devices().size()); }

  bool operator==(const Mesh& other) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// A mesh of the first of `available`, which by default are `devices()`.
MESHMUL_API Mesh make_mesh(const Dims& shape, const std::vector<std::string>& axis_names,
                           std::vector<Device> available = {});

/// For each of an array's axes, the mesh axes that split it, as in `{"x", std::nullopt, {"y",
/// "z"}}`. Axes past the end are not split, and the array is replicated along mesh axes that are
/// not named.
class MESHMUL_API PartitionSpec {
 public:
  struct Entry {
    Entry(std::nullopt_t /*whole*/ = std::nullopt) {}
    Entry(const char* name) : names{name} {}
    Entry(std::string name) : names{std::move(name)} {}
    Entry(std::initializer_list<const char*> major_to_minor)
        : names(major_to_minor.begin(), major_to_minor.end()) {}

    std::vector<std::string> names;
    friend bool operator==(const Entry&, const Entry&) = default;
  };

  PartitionSpec(std::initializer_list<Entry> entries = {}) : entries_(entries) {}
  explicit PartitionSpec(std::vector<Entry> entries) : entries_(std::move(entries)) {}

  const std::vector<Entry>& entries() const { return entries_; }
  /// Trailing axes that are not split make no difference.
  bool operator==(const PartitionSpec& other) const;

 private:
  std::vector<Entry> entries_;
};

/// A mesh and a spec. An axis of n split p ways has shards of ceil(n / p), so the last may be
/// short or empty. A cheap handle, made by the two classes below.
class MESHMUL_API Sharding {
 public:
  /// A single device is a mesh with no axes.
  const Mesh& mesh() const;
  const PartitionSpec& spec() const;

  bool operator==(const Sharding& other) const;

 protected:
  Sharding(Mesh mesh, PartitionSpec spec);

 private:
  friend struct ShardingState;
  std::shared_ptr<const struct ShardingState> state_;
};

class NamedSharding : public Sharding {
 public:
  /// Throws ValueError if the spec names an axis twice, or one that the mesh lacks.
  NamedSharding(Mesh mesh, PartitionSpec spec) : Sharding(std::move(mesh), std::move(spec)) {}
};

class SingleDeviceSharding : public Sharding {
 public:
  explicit SingleDeviceSharding(Device device) : Sharding(Mesh({device}, {}, {}), {}) {}
};

/// A layout and a sharding, either of which may be left open.
class MESHMUL_API Format {
 public:
  Format() = default;
  /// Throws ValueError for a concrete layout with no sharding.
  explicit Format(std::optional<Layout> layout, std::optional<Sharding> sharding = std::nullopt);
  Format(Sharding sharding) : sharding_(std::move(sharding)) {}
  Format(Device device) : sharding_(SingleDeviceSharding(device)) {}

  const std::optional<Layout>& layout() const { return layout_; }
  const std::optional<Sharding>& sharding() const { return sharding_; }
  bool is_auto() const { return layout_ && layout_->is_auto(); }

  friend bool operator==(const Format&, const Format&) = default;

 private:
  std::optional<Layout> layout_;
  std::optional<Sharding> sharding_;
};

/// The part of an array that one device holds: `size` elements from `start`, along each axis.
struct Region {
  Dims start, size;

  friend bool operator==(const Region&, const Region&) = default;
};

MESHMUL_API std::string to_string(const Sharding& sharding);

}  // namespace meshmul
