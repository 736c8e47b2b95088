// The memory that a strided array touches, to find out whether writing one can spoil another.
#pragma once

#include "base/integers.hpp"
#include "meshmul/view.hpp"

namespace meshmul {

/// Answers are cautious: they may report an overlap that is not there, but never miss one.
class Footprint {
 public:
  explicit Footprint(const ConstView& view);

  /// Whether two of the array's own elements may share an address.
  bool may_overlap_itself() const;

  /// Whether this array, at `data`, and another, at `other_data`, may share a byte. Blocks of one
  /// larger matrix that only interleave do not.
  bool may_overlap(const void* data, const Footprint& other, const void* other_data) const {
    const auto distance = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(other_data) -
                                               reinterpret_cast<std::uintptr_t>(data)) +
                          other.lowest_ - lowest_;
    return distance < span_ && -distance < other.span_ && span_ > 0 && other.span_ > 0 &&
           !only_interleave(other, distance);
  }

 private:
  bool only_interleave(const Footprint& other, int64_t distance) const;
  /// The bytes spanned if offsets are taken modulo `period`.
  int64_t span_within(int64_t period) const;

  int64_t element_size_;
  Dims steps_, counts_;  // in bytes, ascending, for the axes that move
  int64_t lowest_ = 0;   // the first byte, from element (0, ..., 0)
  int64_t span_ = 0;
};

}  // namespace meshmul
