// Memory for checks, in which a stray access faults.
#pragma once

#include <cstddef>
#include <span>

namespace meshmul::conformance {

/// Zeroed bytes that lie flush against an inaccessible page: at their end, or at their start.
class GuardedBytes {
 public:
  explicit GuardedBytes(std::size_t size, bool flush_with_end = true);
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;
  ~GuardedBytes();

  std::byte* data() const { return bytes_.data(); }
  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> mapping_, bytes_;
};

}  // namespace meshmul::conformance
