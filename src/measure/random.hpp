// Seeded data that is the same on every platform.
#pragma once

#include <span>
#include <utility>

#include "base/integers.hpp"
#include "meshmul/dtype.hpp"

namespace meshmul::measure {

/// SplitMix64. The standard library's distributions differ between implementations, and are slow.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t value = state_ += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }

  int64_t below(int64_t limit) {
    return static_cast<int64_t>(bits() % static_cast<std::uint64_t>(limit));
  }

  /// From -1 up to 1.
  double uniform() { return static_cast<double>(static_cast<int64_t>(bits())) * 0x1p-63; }

  template <class T>
  void shuffle(std::span<T> values) {
    for (auto left = static_cast<int64_t>(values.size()); left > 1; --left)
      std::swap(values[left - 1], values[below(left)]);
  }

  /// Floats are uniform from -1 to 1, and integers over their whole range.
  void fill(void* data, DType type, int64_t count);

 private:
  std::uint64_t state_;
};

}  // namespace meshmul::measure
