// The seam through which data passes between devices.
//
// There is no reducing collective. Partial sums are exchanged, and each device adds up its share in
// device order, which moves as few bytes and gives the same bits everywhere.
#pragma once

#include <functional>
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

/// Messages that are on their way. Until `wait` has returned, their memory must be left alone.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual void wait() = 0;
};

class Collectives {
 public:
  virtual ~Collectives() = default;
  /// Each message leaves after its sender's earlier launches. It arrives before the launches that
  /// follow the wait; or if null is returned, before all later ones. Sizes may differ. With
  /// `overlaps`, there is other work to do before the wait.
  virtual std::unique_ptr<Transfer> exchange(Pattern pattern, std::span<const Message> messages,
                                             bool overlaps) = 0;
};

/// Between processes. All of them make each call, and each gets every message.
class Network : public Collectives {
 public:
  virtual int rank() const = 0;
  /// Throws ValueError, saying `what` this process has, unless all have the same fingerprint. If
  /// `work` then throws, the job ends.
  virtual void run_together(const std::string& what, std::uint64_t fingerprint,
                            const std::function<void()>& work) = 0;
  virtual std::vector<std::string> all_gather(const std::string& own) = 0;
};

/// Null unless the devices belong to different processes.
Network* network_between(const meshmul::Device& x, const meshmul::Device& y);

using Transfers = std::vector<std::unique_ptr<Transfer>>;

/// Gives each message to what connects its devices, or else copies it.
Transfers exchange(Pattern pattern, std::span<const Message> messages, bool overlaps);

}  // namespace meshmul::backend
