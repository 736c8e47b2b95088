#pragma once

#include "graph/graph.hpp"
#include "meshmul/view.hpp"

namespace meshmul::graph {

/// A traced graph as a module whose function is `main`. The graph's last parameters become these
/// constants, which are row-major.
std::string to_stablehlo(const Graph& graph, std::span<const ConstView> constants);

}  // namespace meshmul::graph
