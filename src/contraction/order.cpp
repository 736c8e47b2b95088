#include "contraction/order.hpp"

#include <bit>
#include <limits>
#include <numeric>

#include "base/integers.hpp"

namespace meshmul {
namespace {

using Order = std::vector<std::pair<int, int>>;

constexpr size_t max_searched_operands = 10;

class Costs {
 public:
  Costs(const std::vector<LabelSet>& operands, const Dims& extents) : extents_(extents) {
    LabelSet used;
    for (const LabelSet& labels : operands) used |= labels;
    for (size_t label = 0; label < extents.size(); ++label) {
      if (used[label]) labels_.push_back(label);
    }
  }

  double size(const LabelSet& labels) const {
    double count = 1;
    for (const size_t label : labels_)
      count *= labels[label] ? static_cast<double>(extents_[label]) : 1;
    return count;
  }

  /// In multiply-adds. Writing an element and reading it again costs as much as dozens of them.
  double product(const LabelSet& operands, const LabelSet& result) const {
    return size(operands) + 32 * size(result);
  }

 private:
  const Dims& extents_;
  std::vector<size_t> labels_;
};

/// Finds the best product of every subset of the operands, the smaller subsets first.
Order search(const std::vector<LabelSet>& operands, const LabelSet& output, const Costs& costs) {
  struct Subset {
    LabelSet all, kept;
    double cost = 0;
    unsigned left = 0;
  };
  const unsigned everything = (1U << operands.size()) - 1;
  std::vector<Subset> subsets(everything + 1);
  for (unsigned set = 1; set <= everything; ++set) {
    subsets[set].all = subsets[set & (set - 1)].all | operands[std::countr_zero(set)];
  }
  for (unsigned set = 1; set <= everything; ++set) {
    Subset& subset = subsets[set];
    subset.kept = subset.all & (subsets[everything ^ set].all | output);
    for (unsigned left = (set - 1) & set; left != 0; left = (left - 1) & set) {
      if (left > (set ^ left)) continue;
      const Subset& x = subsets[left];
      const Subset& y = subsets[set ^ left];
      const double cost = x.cost + y.cost + costs.product(x.kept | y.kept, subset.kept);
      if (subset.left == 0 || cost < subset.cost) {
        subset.cost = cost;
        subset.left = left;
      }
    }
  }
  Order order;
  const auto emit = [&](const auto& self, unsigned set) -> int {
    if (std::has_single_bit(set)) return std::countr_zero(set);
    const int left = self(self, subsets[set].left);
    const int right = self(self, set ^ subsets[set].left);
    order.emplace_back(left, right);
    return static_cast<int>(operands.size() + order.size()) - 1;
  };
  emit(emit, everything);
  return order;
}

/// Repeatedly takes the pair that frees the most memory; outer products come last.
Order greedy(std::vector<LabelSet> values, const LabelSet& output, const Costs& costs) {
  std::vector<int> live(values.size());
  std::iota(live.begin(), live.end(), 0);
  Order order;
  while (live.size() > 1) {
    // The labels that are wanted in more than one place, and in more than two.
    LabelSet once = output;
    LabelSet twice;
    LabelSet thrice;
    for (const int value : live) {
      thrice |= twice & values[value];
      twice |= once & values[value];
      once |= values[value];
    }
    std::pair<bool, double> best_score;
    std::pair<int, int> best = {-1, -1};
    LabelSet best_result;
    for (size_t i = 0; i < live.size(); ++i) {
      for (size_t j = i + 1; j < live.size(); ++j) {
        const LabelSet& x = values[live[i]];
        const LabelSet& y = values[live[j]];
        const LabelSet result = ((x ^ y) & twice) | (x & y & thrice);
        const std::pair score = {(x & y).none(),
                                 costs.size(result) - costs.size(x) - costs.size(y)};
        if (best.first < 0 || score < best_score) {
          best_score = score;
          best = {live[i], live[j]};
          best_result = result;
        }
      }
    }
    order.push_back(best);
    std::erase(live, best.first);
    std::erase(live, best.second);
    live.push_back(static_cast<int>(values.size()));
    values.push_back(best_result);
  }
  return order;
}

}  // namespace

Order pairwise_order(const std::vector<LabelSet>& operands, const LabelSet& output,
                     const Dims& extents) {
  if (operands.size() == 2) return {{0, 1}};
  const Costs costs(operands, extents);
  return operands.size() <= max_searched_operands ? search(operands, output, costs)
                                                  : greedy(operands, output, costs);
}

}  // namespace meshmul
