// Chooses the order in which many operands are multiplied, two at a time.
#pragma once

#include <bitset>
#include <utility>
#include <vector>

#include "meshmul/dims.hpp"

namespace meshmul {

/// Room for both cases of every letter and an ellipsis, or for the axes of two operands.
using LabelSet = std::bitset<2 * max_rank>;

/// The pairs to multiply. Operands are numbered from 0, and each product takes the next number.
/// The order has the least cost for up to 10 operands, and is greedy beyond.
std::vector<std::pair<int, int>> pairwise_order(const std::vector<LabelSet>& operands,
                                                const LabelSet& output, const Dims& extents);

}  // namespace meshmul
