#pragma once

#include <atomic>
#include <mutex>
#include <optional>

namespace meshmul {

/// A value that is made when it is first asked for, by whichever thread that is. If making it
/// throws, the next call tries again.
template <class Value>
class Lazy {
 public:
  template <class Make>
  const Value& get(const Make& make) const {
    if (!is_made_.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(mutex_);
      if (!value_) value_.emplace(make());
      is_made_.store(true, std::memory_order_release);
    }
    return *value_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::atomic<bool> is_made_ = false;
  mutable std::optional<Value> value_;
};

}  // namespace meshmul
