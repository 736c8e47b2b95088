#include "device/collectives.hpp"

#include <algorithm>

namespace meshmul::backend {

void exchange(Pattern pattern, std::span<const Message> messages) {
  std::vector<std::pair<Collectives*, std::vector<Message>>> routed;
  for (const Message& message : messages) {
    Device& sender = backend_of(message.sender);
    Device& receiver = backend_of(message.receiver);
    Collectives* route = sender.route_to(receiver);
    if (route == nullptr) {
      receiver.receive(message.to, sender, message.from, message.bytes);
      continue;
    }
    auto found = std::find_if(routed.begin(), routed.end(),
                              [&](const auto& entry) { return entry.first == route; });
    if (found == routed.end()) found = routed.insert(found, {route, {}});
    found->second.push_back(message);
  }
  for (const auto& [route, share] : routed) route->exchange(pattern, share);
}

}  // namespace meshmul::backend
