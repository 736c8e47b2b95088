#include "layout/index_map.hpp"

#include <utility>

namespace meshmul {

IndexMap::IndexMap(std::vector<Level> levels, int64_t stride)
    : stride_(stride), levels_(std::move(levels)) {
  // A level that only continues the one inside it is dropped, so that contiguous axes are linear.
  for (size_t i = levels_.size(); i-- > 0;) {
    const Level inner = i + 1 < levels_.size() ? levels_[i + 1] : Level{1, stride_};
    const Level outer = levels_[i];
    if (outer.period % inner.period == 0 &&
        outer.stride == outer.period / inner.period * inner.stride) {
      levels_.erase(levels_.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }
  while (!levels_.empty() && levels_.back().period == 1) {
    stride_ = levels_.back().stride;
    levels_.pop_back();
  }
}

IndexMap IndexMap::nested_in(const IndexMap& outer, int64_t extent) const {
  if (extent == 1) return outer;
  std::vector<Level> levels;
  for (const Level& level : outer.levels_) levels.push_back({level.period * extent, level.stride});
  levels.push_back({extent, outer.stride_});
  for (const Level& level : levels_) {
    if (level.period < extent) levels.push_back(level);
  }
  return {std::move(levels), stride_};
}

IndexMap IndexMap::scaled(int64_t factor) const {
  IndexMap map = *this;
  map.stride_ *= factor;
  for (Level& level : map.levels_) level.stride *= factor;
  return map;
}

}  // namespace meshmul
