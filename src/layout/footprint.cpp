#include "layout/footprint.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace meshmul {

Footprint::Footprint(const ConstView& view) : element_size_(itemsize(view.dtype())) {
  if (view.size() == 0) return;
  span_ = element_size_;
  for (int axis = 0; axis < view.ndim(); ++axis) {
    const int64_t count = view.shape()[axis];
    if (count == 1) continue;
    const int64_t stride = view.strides()[axis] * element_size_;
    lowest_ += std::min<int64_t>(stride, 0) * (count - 1);
    span_ += std::abs(stride) * (count - 1);
    steps_.push_back(std::abs(stride));
    counts_.push_back(count);
    for (size_t i = steps_.size() - 1; i > 0 && steps_[i] < steps_[i - 1]; --i) {
      std::swap(steps_[i], steps_[i - 1]);
      std::swap(counts_[i], counts_[i - 1]);
    }
  }
}

bool Footprint::may_overlap_itself() const {
  int64_t span = element_size_;
  for (size_t i = 0; i < steps_.size(); ++i) {
    if (steps_[i] < span) return true;
    span += steps_[i] * (counts_[i] - 1);
  }
  return false;
}

int64_t Footprint::span_within(int64_t period) const {
  int64_t span = element_size_;
  for (size_t i = 0; i < steps_.size(); ++i) span += steps_[i] % period * (counts_[i] - 1);
  return span;
}

bool Footprint::only_interleave(const Footprint& other, int64_t distance) const {
  const auto separates = [&](int64_t period) {
    if (period == 0) return false;
    const int64_t start = (distance % period + period) % period;
    return span_within(period) <= start && start + other.span_within(period) <= period;
  };
  return std::any_of(steps_.begin(), steps_.end(), separates) ||
         std::any_of(other.steps_.begin(), other.steps_.end(), separates);
}

}  // namespace meshmul
