// Any sharding to any other: each device takes each piece that it lacks from one that has it.
#include "base/text.hpp"
#include "compile/passes.hpp"
#include "compile/plan.hpp"
#include "contraction/labelled.hpp"

namespace meshmul::compile {
namespace {

/// A region of an array, and the buffer that holds exactly that.
struct Held {
  Region region;
  int buffer;
};

class Resharder {
 public:
  Resharder(Plan& plan, const Node& node)
      : plan_(plan), node_(node), size_(itemsize(node.shape.dtype)) {}

  std::vector<int> run(const Sharding& from, const std::vector<int>& sources) {
    std::vector<std::vector<Held>> replicas;  // for each distinct region
    for (int position = 0; position < from.mesh().size(); ++position) {
      const Held held = {region_of(from, node_.shape.dims, position), sources[position]};
      const auto same = std::find_if(replicas.begin(), replicas.end(), [&](const auto& list) {
        return list[0].region == held.region;
      });
      (same != replicas.end() ? *same : replicas.emplace_back()).push_back(held);
    }
    const Sharding& to = sharding_of(node_);
    std::vector<int> results;
    for (int position = 0; position < to.mesh().size(); ++position) {
      const Device& device = to.mesh().devices()[position];
      const Region wanted = region_of(to, node_.shape.dims, position);
      const int own = position_of(from.mesh(), device, position);
      if (own >= 0 && region_of(from, node_.shape.dims, own) == wanted) {
        results.push_back(sources[own]);
        continue;
      }
      const Held target = {wanted,
                           results.emplace_back(plan_.add_buffer(device, volume(wanted) * size_))};
      for (const auto& list : replicas) {
        const Region piece = intersection(wanted, list[0].region);
        if (volume(piece) == 0) continue;
        const auto near = std::find_if(list.begin(), list.end(),
                                       [&](const Held& held) { return device_of(held) == device; });
        if (near != list.end()) {
          copy(before_, piece, *near, target);
        } else {
          send(piece, list[position % list.size()], target);
        }
      }
    }
    finish(replicas.size() == 1);
    return results;
  }

 private:
  Device device_of(const Held& held) const { return plan_.buffers[held.buffer].device; }

  Address address(const Region& piece, const Held& held) const {
    const Dims strides = strides_of(layout_of(node_), held.region.size);
    int64_t offset = 0;
    for (size_t axis = 0; axis < strides.size(); ++axis)
      offset += (piece.start[axis] - held.region.start[axis]) * strides[axis];
    return {held.buffer, offset * size_};
  }

  bool is_contiguous(const Region& piece, const Held& held) const {
    const Dims dense = strides_of(layout_of(node_), piece.size);
    const Dims actual = strides_of(layout_of(node_), held.region.size);
    for (size_t axis = 0; axis < dense.size(); ++axis) {
      if (piece.size[axis] > 1 && dense[axis] != actual[axis]) return false;
    }
    return true;
  }

  void copy(std::vector<Instruction>& list, const Region& piece, const Held& from, const Held& to) {
    const auto see = [&](const Held& held) {
      return Labelled(
          {node_.shape.dtype, piece.size, strides_of(layout_of(node_), held.region.size)},
          axes_up_to(piece.size.size()), piece.size.size());
    };
    const Address source = address(piece, from);
    list.emplace_back(
        Launch{backend_of(device_of(from)).prepare(map_of(piece.size, see(from), see(to))),
               address(piece, to),
               {source, source}});
    copied_bytes_ += 2 * static_cast<double>(volume(piece) * size_);
  }

  /// A piece that is not contiguous at either end passes through a buffer there.
  void send(const Region& piece, Held from, Held to) {
    const int64_t bytes = volume(piece) * size_;
    sends_whole_shards_ = sends_whole_shards_ && piece == from.region;
    if (!is_contiguous(piece, from)) {
      const Held packed = {piece, plan_.add_buffer(device_of(from), bytes)};
      copy(before_, piece, from, packed);
      from = packed;
    }
    if (!is_contiguous(piece, to)) {
      const Held packed = {piece, plan_.add_buffer(device_of(to), bytes)};
      copy(after_, piece, packed, to);
      to = packed;
    }
    moves_.push_back({address(piece, from), address(piece, to), bytes});
    sent_bytes_ += static_cast<double>(bytes);
  }

  void finish(bool has_one_source) {
    using enum backend::Pattern;
    const backend::Pattern pattern = !sends_whole_shards_ ? all_to_all
                                     : has_one_source     ? broadcast
                                                          : all_gather;
    const char* name = moves_.empty()          ? "slice"
                       : pattern == all_to_all ? "all-to-all"
                       : pattern == broadcast  ? "broadcast"
                                               : "all-gather";
    plan_.steps.push_back(concat(name, ' ', node_.shape, ": ",
                                 whole(moves_.empty() ? copied_bytes_ : sent_bytes_),
                                 " bytes, because of ", node_.reason, '\n', node_.format));
    plan_.memory_bytes += copied_bytes_;
    plan_.exchanged_bytes += sent_bytes_;
    if (!moves_.empty()) before_.emplace_back(Exchange{pattern, std::move(moves_)});
    for (auto* list : {&before_, &after_})
      std::move(list->begin(), list->end(), std::back_inserter(plan_.instructions));
  }

  Plan& plan_;
  const Node& node_;
  int size_;
  std::vector<Instruction> before_, after_;  // the exchange
  std::vector<Exchange::Move> moves_;
  bool sends_whole_shards_ = true;
  double copied_bytes_ = 0, sent_bytes_ = 0;
};

}  // namespace

std::vector<int> lower_reshard(Plan& plan, const Node& node, const Node& from,
                               const std::vector<int>& sources) {
  return Resharder(plan, node).run(sharding_of(from), sources);
}

}  // namespace meshmul::compile
