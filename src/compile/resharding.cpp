#include "compile/resharding.hpp"

#include <utility>

#include "base/text.hpp"
#include "compile/passes.hpp"
#include "contraction/labelled.hpp"
#include "meshmul/error.hpp"

namespace meshmul::compile {
namespace {

/// The smallest region around them all.
Region around(const std::vector<Region>& regions) {
  Region all = regions[0];
  for (const Region& region : regions) {
    for (size_t axis = 0; axis < all.size.size(); ++axis) {
      const int64_t end =
          std::max(all.start[axis] + all.size[axis], region.start[axis] + region.size[axis]);
      all.start[axis] = std::min(all.start[axis], region.start[axis]);
      all.size[axis] = end - all.start[axis];
    }
  }
  return all;
}

}  // namespace

Resharder::Resharder(Plan& plan, const Node& node, const std::vector<int>& sources)
    : plan_(plan), node_(node), size_(itemsize(node.shape.dtype)) {
  for (const int buffer : sources) {
    const Held& held = shards_.emplace_back(Held{
        region_of(sharding_of(node), node.shape.dims, static_cast<int>(shards_.size())), buffer});
    const auto same = std::find_if(replicas_.begin(), replicas_.end(),
                                   [&](const auto& list) { return list[0].region == held.region; });
    (same != replicas_.end() ? *same : replicas_.emplace_back()).push_back(held);
  }
}

Resharder::Moves Resharder::fetch(const Mesh& mesh, const std::vector<Region>& wanted,
                                  bool may_be_within) {
  const Region all_wanted = around(wanted);
  std::vector<const std::vector<Held>*> useful;
  for (const auto& list : replicas_) {
    if (volume(intersection(all_wanted, list[0].region)) > 0) useful.push_back(&list);
  }
  for (int position = 0; position < mesh.size(); ++position) {
    const Device& device = mesh.devices()[position];
    const Region& region = wanted[position];
    const int own = position_of(sharding_of(node_).mesh(), device, position);
    if (own >= 0 && (shards_[own].region == region ||
                     (may_be_within && intersection(region, shards_[own].region) == region &&
                      address(region, shards_[own]).offset % 64 == 0))) {
      moves_.results.push_back(shards_[own]);
      continue;
    }
    const Held target =
        moves_.results.emplace_back(Held{region, plan_.add_buffer(device, volume(region) * size_)});
    for (const std::vector<Held>* list : useful) {
      const Region piece = intersection(region, list->front().region);
      if (volume(piece) == 0) continue;
      const Held& source = nearest(*list, device, position);
      device_of(source) == device ? copy(moves_.start, piece, source, target)
                                  : send(piece, source, target);
    }
  }
  if (!exchange_.moves.empty()) {
    using enum backend::Pattern;
    exchange_.pattern = !sends_whole_shards_    ? all_to_all
                        : replicas_.size() == 1 ? broadcast
                                                : all_gather;
    moves_.name = exchange_.pattern == all_to_all  ? "all-to-all"
                  : exchange_.pattern == broadcast ? "broadcast"
                                                   : "all-gather";
    exchange_.number = plan_.exchanges++;
    moves_.finish.insert(moves_.finish.begin(), Await{exchange_.number});
    moves_.start.emplace_back(std::exchange(exchange_, {}));
  }
  plan_.memory_bytes += moves_.copied_bytes;
  plan_.exchanged_bytes += moves_.sent_bytes;
  packed_.clear();
  sends_whole_shards_ = true;
  return std::exchange(moves_, {});
}

/// The device's own; else one in its process; else one that spreads the load.
const Held& Resharder::nearest(const std::vector<Held>& replicas, const Device& device,
                               int position) const {
  const auto own = std::find_if(replicas.begin(), replicas.end(),
                                [&](const Held& held) { return device_of(held) == device; });
  if (own != replicas.end()) return *own;
  for (size_t i = 0; i < replicas.size(); ++i) {
    const Held& held = replicas[(position + i) % replicas.size()];
    const bool is_private = DeviceState::of(device_of(held)).network == nullptr;
    if (is_private || (DeviceState::of(device).network == nullptr
                           ? is_addressable(device_of(held))
                           : device_of(held).process_index() == device.process_index()))
      return held;
  }
  if (DeviceState::of(device).network == nullptr) {
    throw ValueError(
        concat("this rank does not hold all of the array ", node_.shape, ": part is on ",
               device_of(replicas[0]), ", of rank ", device_of(replicas[0]).process_index(),
               "; read its addressable_shards, or call distributed.gather on every rank"));
  }
  return replicas[position % replicas.size()];
}

Dims Resharder::strides_in(const Held& held) const {
  return strides_of(layout_of(node_), held.region.size);
}

Address Resharder::address(const Region& piece, const Held& held) const {
  const Dims strides = strides_in(held);
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis)
    offset += (piece.start[axis] - held.region.start[axis]) * strides[axis];
  return {held.buffer, volume(piece) > 0 ? offset * size_ : 0};
}

bool Resharder::is_contiguous(const Region& piece, const Held& held) const {
  const Dims dense = strides_of(layout_of(node_), piece.size);
  const Dims actual = strides_in(held);
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    if (piece.size[axis] > 1 && dense[axis] != actual[axis]) return false;
  }
  return true;
}

void Resharder::copy(std::vector<Instruction>& list, const Region& piece, const Held& from,
                     const Held& to) {
  const auto see = [&](const Held& held) {
    return Labelled({node_.shape.dtype, piece.size, strides_in(held)},
                    axes_up_to(piece.size.size()), piece.size.size());
  };
  const Address source = address(piece, from);
  list.emplace_back(
      Launch{backend_of(device_of(from)).prepare(map_of(piece.size, see(from), see(to))),
             address(piece, to),
             {source, source}});
  moves_.copied_bytes += 2 * static_cast<double>(volume(piece) * size_);
}

/// A piece that is not contiguous at either end passes through a buffer there.
void Resharder::send(const Region& piece, Held from, Held to) {
  // Every rank has its own copy of what is on a private device.
  if (DeviceState::of(device_of(from)).network == nullptr && !is_addressable(device_of(to))) return;
  const int64_t bytes = volume(piece) * size_;
  sends_whole_shards_ = sends_whole_shards_ && piece == from.region;
  if (!is_contiguous(piece, from)) {
    std::vector<Held>& packed = packed_[from.buffer];
    auto found = std::find_if(packed.begin(), packed.end(),
                              [&](const Held& held) { return held.region == piece; });
    if (found == packed.end()) {
      found = packed.insert(found, {piece, plan_.add_buffer(device_of(from), bytes)});
      copy(moves_.start, piece, from, *found);
    }
    from = *found;
  }
  if (!is_contiguous(piece, to)) {
    const Held packed = {piece, plan_.add_buffer(device_of(to), bytes)};
    copy(moves_.finish, piece, packed, to);
    to = packed;
  }
  exchange_.moves.push_back({address(piece, from), address(piece, to), bytes});
  moves_.sent_bytes += static_cast<double>(bytes);
}

std::vector<int> lower_reshard(Plan& plan, const Node& node, const Node& from,
                               const std::vector<int>& sources) {
  const Mesh& mesh = sharding_of(node).mesh();
  std::vector<Region> wanted;
  for (int position = 0; position < mesh.size(); ++position)
    wanted.push_back(region_of(sharding_of(node), node.shape.dims, position));
  Resharder::Moves moves = Resharder(plan, from, sources).fetch(mesh, wanted, false);
  plan.steps.push_back(concat(moves.name, ' ', node.shape, ": ",
                              whole(moves.sent_bytes == 0 ? moves.copied_bytes : moves.sent_bytes),
                              " bytes, because of ", node.reason, '\n', node.format));
  plan.append(std::move(moves.start));
  plan.append(std::move(moves.finish));
  std::vector<int> results;
  for (const Held& held : moves.results) results.push_back(held.buffer);
  return results;
}

}  // namespace meshmul::compile
