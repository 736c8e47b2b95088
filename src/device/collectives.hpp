// The seam through which data passes between devices.
//
// There is no reducing collective. Partial sums are exchanged, and each device adds up its share in
// device order, which moves as few bytes and gives the same bits everywhere.
#pragma once

#include <span>

#include "device/handle.hpp"

namespace meshmul::backend {

/// What an exchange's messages amount to, for a transport that has a faster call for it.
enum class Pattern : std::uint8_t { broadcast, all_gather, all_to_all };

/// Contiguous bytes, between addresses on two devices.
struct Message {
  meshmul::Device sender;
  const void* from;
  meshmul::Device receiver;
  void* to;
  size_t bytes;
};

class Collectives {
 public:
  virtual ~Collectives() = default;
  /// Each message leaves after its sender's earlier launches, and arrives before its receiver's
  /// later ones. Sizes may differ.
  virtual void exchange(Pattern pattern, std::span<const Message> messages) = 0;
};

/// Gives each message to its sender's route to its receiver, or else copies it.
void exchange(Pattern pattern, std::span<const Message> messages);

}  // namespace meshmul::backend
