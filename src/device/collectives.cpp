#include "device/collectives.hpp"

#include <algorithm>

namespace meshmul::backend {

Network* network_between(const meshmul::Device& x, const meshmul::Device& y) {
  const DeviceState& first = DeviceState::of(x);
  const DeviceState& second = DeviceState::of(y);
  return second.network != nullptr && first.process != second.process ? first.network : nullptr;
}

Transfers exchange(Pattern pattern, std::span<const Message> messages, bool overlaps) {
  struct Share {
    Collectives* route;
    std::vector<Message> messages;
  };
  std::vector<Share> shares;
  for (const Message& message : messages) {
    Collectives* route = network_between(message.sender, message.receiver);
    Collectives* direct = DeviceState::of(message.sender).direct_route;
    if (route != nullptr && direct != nullptr &&
        direct == DeviceState::of(message.receiver).direct_route)
      route = direct;
    if (route == nullptr && !is_addressable(message.receiver)) continue;
    if (route == nullptr) route = backend_of(message.sender).route_to(backend_of(message.receiver));
    if (route == nullptr) {
      backend_of(message.receiver)
          .receive(message.to, backend_of(message.sender), message.from, message.bytes);
      continue;
    }
    auto found = std::find_if(shares.begin(), shares.end(),
                              [&](const Share& share) { return share.route == route; });
    if (found == shares.end()) found = shares.insert(found, {route, {}});
    found->messages.push_back(message);
  }
  Transfers transfers;
  for (const Share& share : shares) {
    if (auto transfer = share.route->exchange(pattern, share.messages, overlaps))
      transfers.push_back(std::move(transfer));
  }
  return transfers;
}

}  // namespace meshmul::backend
