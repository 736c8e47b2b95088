#include <set>

#include "base/text.hpp"
#include "meshmul/error.hpp"
#include "sharding/regions.hpp"

namespace meshmul {

struct Mesh::State {
  std::vector<Device> devices;
  Dims shape;
  std::vector<std::string> axis_names;

  friend bool operator==(const State&, const State&) = default;
};

Mesh::Mesh(std::vector<Device> devices, Dims shape, std::vector<std::string> axis_names) {
  if (shape.size() != axis_names.size())
    throw ValueError(concat("Mesh: the shape ", shape, " needs ", shape.size(), " axis names, not ",
                            axis_names.size()));
  if (shape.size() > max_mesh_axes)
    throw ValueError(concat("a mesh may have ", max_mesh_axes, " axes, not ", shape.size()));
  if (devices.empty() || checked_size(shape) != std::ssize(devices))
    throw ValueError(concat("Mesh: ", devices.size(), " devices cannot fill the shape ", shape));
  for (const std::string& name : axis_names) {
    if (std::count(axis_names.begin(), axis_names.end(), name) > 1)
      throw ValueError(concat("Mesh: two axes are named ", in_quotes(name)));
  }
  std::set<const DeviceState*> seen;
  for (const Device& device : devices) {
    if (!seen.insert(&DeviceState::of(device)).second)
      throw ValueError(concat("Mesh: the device ", device, " appears twice"));
  }
  state_ =
      std::make_shared<State>(State{std::move(devices), std::move(shape), std::move(axis_names)});
}

const std::vector<Device>& Mesh::devices() const { return state_->devices; }
const Dims& Mesh::shape() const { return state_->shape; }
const std::vector<std::string>& Mesh::axis_names() const { return state_->axis_names; }
bool Mesh::operator==(const Mesh& other) const {
  return state_ == other.state_ || *state_ == *other.state_;
}

bool PartitionSpec::operator==(const PartitionSpec& other) const {
  const auto at = [](const PartitionSpec& spec, size_t i) {
    return i < spec.entries_.size() ? spec.entries_[i] : Entry();
  };
  for (size_t i = 0; i < std::max(entries_.size(), other.entries_.size()); ++i) {
    if (at(*this, i) != at(other, i)) return false;
  }
  return true;
}

Sharding::Sharding(Mesh mesh, PartitionSpec spec) {
  const std::vector<std::string>& known = mesh.axis_names();
  Splits splits;
  Dims used;
  for (const PartitionSpec::Entry& entry : spec.entries()) {
    Dims& split = splits.emplace_back();
    for (const std::string& name : entry.names) {
      const int64_t axis = std::find(known.begin(), known.end(), name) - known.begin();
      if (axis == std::ssize(known)) {
        std::string names;
        for (const std::string& each : known) names += ' ' + in_quotes(each);
        throw ValueError(
            concat("NamedSharding: the mesh has no axis ", in_quotes(name), "; it has", names));
      }
      if (contains(used, axis))
        throw ValueError(
            concat("NamedSharding: the mesh axis ", in_quotes(name), " is used twice"));
      used.push_back(axis);
      split.push_back(axis);
    }
  }
  while (!splits.empty() && splits.back().empty()) splits.pop_back();
  state_ = std::make_shared<ShardingState>(
      ShardingState{std::move(mesh), std::move(spec), std::move(splits)});
}

const Mesh& Sharding::mesh() const { return state_->mesh; }
const PartitionSpec& Sharding::spec() const { return state_->spec; }
bool Sharding::operator==(const Sharding& other) const {
  return state_ == other.state_ ||
         (state_->mesh == other.state_->mesh && state_->splits == other.state_->splits);
}

Format::Format(std::optional<Layout> layout, std::optional<Sharding> sharding)
    : layout_(std::move(layout)), sharding_(std::move(sharding)) {
  if (layout_ && !layout_->is_auto() && !sharding_) {
    throw ValueError(concat("Format: the layout ", *layout_,
                            " describes one shard, so it needs a sharding too"));
  }
}

}  // namespace meshmul
