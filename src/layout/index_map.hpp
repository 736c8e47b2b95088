// Where each value of an index lies in memory.
#pragma once

#include <vector>

#include "base/integers.hpp"

namespace meshmul {

/// Maps an index to an offset: by one stride, or through nested tiles.
///
/// From the outermost level inwards, `offset += i / period * stride; i %= period`, and what is left
/// of i is multiplied by the inner stride. That describes an axis of a tiled layout, and equally
/// several strided axes walked as one index.
class IndexMap {
 public:
  struct Level {
    int64_t period;
    int64_t stride;
    friend bool operator==(const Level&, const Level&) = default;
  };

  IndexMap() = default;
  IndexMap(int64_t stride) : stride_(stride) {}
  /// `levels` come outermost first, with falling periods.
  IndexMap(std::vector<Level> levels, int64_t stride);

  int64_t stride() const { return stride_; }
  const std::vector<Level>& levels() const { return levels_; }
  bool is_linear() const { return levels_.empty(); }

  int64_t operator()(int64_t i) const { return locate(i, 1).offset; }

  /// Consecutive indices that lie one inner stride apart.
  struct Run {
    int64_t offset;
    int64_t length;
  };

  /// The run that starts at index `i`, cut to at most `limit` indices.
  Run locate(int64_t i, int64_t limit) const {
    int64_t offset = 0;
    for (const Level& level : levels_) {
      offset += i / level.period * level.stride;
      i %= level.period;
      limit = level.period - i < limit ? level.period - i : limit;
    }
    return {offset + i * stride_, limit};
  }

  /// The map of `outer_index * extent + i`, where this map places i and `outer` places outer_index.
  IndexMap nested_in(const IndexMap& outer, int64_t extent) const;

  /// This map with every stride multiplied, to turn elements into bytes.
  IndexMap scaled(int64_t factor) const;

  friend bool operator==(const IndexMap&, const IndexMap&) = default;

 private:
  int64_t stride_ = 0;
  std::vector<Level> levels_;
};

}  // namespace meshmul
