#include "graph/gradients.hpp"

#include <numbers>

#include "base/dtypes.hpp"
#include "contraction/contraction.hpp"
#include "graph/operations.hpp"

namespace meshmul::graph {
namespace {

/// A value that takes arithmetic operators, so that derivatives read as formulas.
struct Symbol {
  Graph& graph;
  Value value;

  Symbol apply(Op op) const { return {graph, elementwise(graph, op, {value})}; }
  Symbol apply(Op op, Symbol y) const { return {graph, elementwise(graph, op, {value, y.value})}; }
  Symbol constant(double number) const {
    return {graph, literal(graph, number, graph[value].shape.dtype)};
  }
  Symbol as(DType type) const { return {graph, convert(graph, value, type)}; }

  Symbol operator-() const { return apply(Op::negate); }
  Symbol operator+(Symbol y) const { return apply(Op::add, y); }
  Symbol operator-(Symbol y) const { return apply(Op::subtract, y); }
  Symbol operator*(Symbol y) const { return apply(Op::multiply, y); }
  Symbol operator/(Symbol y) const { return apply(Op::divide, y); }
  Symbol operator+(double y) const { return *this + constant(y); }
  Symbol operator*(double y) const { return *this * constant(y); }
};

Symbol gelu_slope(Symbol x) {
  constexpr double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double cubic = 0.044715;
  const Symbol square = x * x;
  const Symbol t = (x * (square * (scale * cubic) + scale)).apply(Op::tanh);
  const Symbol inner_slope = square * (3 * scale * cubic) + scale;
  return (t + 1) * (x * (x.constant(1) - t) * inner_slope + 1) * 0.5;
}

/// The cotangent of one operand of a map, in the result's shape.
Symbol through_map(const Node& node, size_t operand, Symbol result, Symbol cotangent) {
  Graph& graph = result.graph;
  const auto in_full = [&](size_t i) -> Symbol {
    const Equation& equation = node.equation;
    if (equation.inputs[i] == equation.output) return {graph, node.inputs[i]};
    return {graph,
            graph.add_loops(Kind::map, {{equation.inputs[i]}, equation.output, equation.extents},
                            {node.inputs[i]}, graph[node.inputs[i]].shape.dtype)};
  };
  const Symbol x = in_full(operand);
  const Symbol other = in_full(node.inputs.size() - 1 - operand);
  const DType wide = promote_types(node.shape.dtype, DType::f32);
  switch (node.op) {
    case Op::negate:
    case Op::conjugate: return cotangent.apply(node.op);
    case Op::relu: return cotangent.apply(Op::mask, result.apply(Op::greater, result.constant(0)));
    case Op::gelu: return cotangent * gelu_slope(x.as(wide));
    case Op::erf: return cotangent * (-(x * x)).apply(Op::exp) * (2 * std::numbers::inv_sqrtpi);
    case Op::tanh: return cotangent * (result + 1) * (result.constant(1) - result);
    case Op::exp: return cotangent * result;
    case Op::sin: return cotangent * x.apply(Op::cos);
    case Op::cos: return -cotangent * x.apply(Op::sin);
    case Op::subtract: return operand == 0 ? cotangent : -cotangent;
    case Op::multiply: return cotangent * other;
    case Op::divide: return operand == 0 ? cotangent / other : -cotangent * result / x;
    case Op::maximum:
      return cotangent.apply(Op::mask, x.apply(Op::equal, result)) /
             (x.apply(Op::equal, other) + 1);
    case Op::mask: return cotangent.apply(Op::mask, other);
    default: return cotangent;
  }
}

class Differentiator {
 public:
  explicit Differentiator(Graph& graph) : graph_(graph) {}

  /// The cotangent of one of a node's inputs, in any type.
  Value through(const Node& node, size_t operand, Value result, Value cotangent) {
    const Value input = node.inputs[operand];
    const Equation& equation = node.equation;
    switch (node.kind) {
      case Kind::reshape: return reshape(graph_, cotangent, graph_[input].shape.dims);
      case Kind::transpose: return transpose(graph_, cotangent, inverse(equation.output));
      case Kind::constraint:
        return node.format.sharding() ? constrain(graph_, cotangent, *node.format.sharding())
                                      : cotangent;
      case Kind::sum: return spread(cotangent, equation);
      case Kind::max: return through_max(node, result, cotangent);
      case Kind::product: return through_product(node, operand, cotangent);
      default:
        return gather(through_map(node, operand, {graph_, result}, {graph_, cotangent}).value,
                      equation, equation.inputs[operand]);
    }
  }

 private:
  DType type_of(Value value) const { return graph_[value].shape.dtype; }

  /// Broadcasts a reduction's result over its input.
  Value spread(Value value, const Equation& equation) {
    return graph_.add_loops(Kind::map, {{equation.output}, equation.inputs[0], equation.extents},
                            {value}, type_of(value));
  }

  /// Undoes a broadcast by summing, and a diagonal by putting zeros around it.
  Value gather(Value value, const Equation& equation, const Dims& labels) {
    if (labels == equation.output) return value;
    Dims extents = equation.extents;
    Dims distinct;
    for (const int64_t label : labels) {
      distinct.push_back(contains(distinct, label) ? std::ssize(extents) : label);
      if (distinct.back() != label) extents.push_back(extents[label]);
    }
    if (distinct == labels)
      return graph_.add_loops(Kind::sum, {{equation.output}, labels, extents}, {value},
                              type_of(value));

    value = graph_.add_loops(Kind::map, {{equation.output}, distinct, extents}, {value},
                             type_of(value));
    for (size_t axis = 0; axis < labels.size(); ++axis) {
      if (distinct[axis] == labels[axis]) continue;
      const Value iota =
          graph_.add({.kind = Kind::iota, .shape = {DType::i64, {extents[labels[axis]]}}});
      const Value on_diagonal =
          graph_.add_loops(Kind::map, {{{labels[axis]}, {distinct[axis]}}, distinct, extents},
                           {iota, iota}, DType::i64, Op::equal);
      value = elementwise(graph_, Op::mask, {value, on_diagonal});
    }
    return value;
  }

  /// Equal maxima share the cotangent.
  Value through_max(const Node& node, Value result, Value cotangent) {
    const Value is_max =
        elementwise(graph_, Op::equal, {node.inputs[0], spread(result, node.equation)});
    const Value count = graph_.add_loops(Kind::sum, node.equation, {is_max},
                                         promote_types(node.shape.dtype, DType::f32));
    return elementwise(
        graph_, Op::mask,
        {spread(elementwise(graph_, Op::divide, {cotangent, count}), node.equation), is_max});
  }

  Value through_product(const Node& node, size_t operand, Value cotangent) {
    const Value other = node.inputs[1 - operand];
    Equation equation = node.equation;
    Values inputs = node.inputs;
    std::swap(equation.inputs[operand], equation.output);
    inputs[operand] = cotangent;
    const DType wanted = type_of(node.inputs[operand]);
    const DType natural = promote_types(type_of(cotangent), type_of(other));
    const Value product =
        graph_.add_loops(Kind::product, equation, inputs,
                         is_complex(natural) == is_complex(wanted) ? wanted : natural);
    graph_.nodes[product].options.precision = node.options.precision;
    return product;
  }

  Graph& graph_;
};

/// Whether a change in the operand can change the result.
bool is_differentiable(const Node& node, size_t operand) {
  return is_inexact(node.shape.dtype) && node.op != Op::greater && node.op != Op::equal &&
         !(node.op == Op::mask && operand == 1);
}

}  // namespace

Values pull_back(Graph& graph, const Values& primals, const Values& outputs,
                 const Values& cotangents) {
  const Value end = graph.size();
  std::vector<bool> varies(end);
  for (const Value primal : primals) varies[primal] = true;
  for (Value value = 0; value < end; ++value) {
    for (size_t i = 0; i < graph[value].inputs.size(); ++i) {
      if (varies[graph[value].inputs[i]] && is_differentiable(graph[value], i))
        varies[value] = true;
    }
  }
  Values totals(end, -1);
  const auto accumulate = [&](Value value, Value cotangent) {
    cotangent = convert(graph, cotangent, graph[value].shape.dtype);
    totals[value] =
        totals[value] < 0 ? cotangent : elementwise(graph, Op::add, {totals[value], cotangent});
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (varies[outputs[i]]) accumulate(outputs[i], cotangents[i]);
  }
  const bool was_on_host = graph.on_host;
  for (Value value = end; value-- > 0;) {
    if (totals[value] < 0) continue;
    const Node node = graph[value];  // a copy, since the graph grows
    graph.on_host = node.on_host;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (varies[node.inputs[i]] && is_differentiable(node, i))
        accumulate(node.inputs[i], Differentiator(graph).through(node, i, value, totals[value]));
    }
  }
  graph.on_host = was_on_host;
  Values gradients;
  for (const Value primal : primals) {
    const Shape shape = graph[primal].shape;
    gradients.push_back(totals[primal] >= 0
                            ? totals[primal]
                            : broadcast_to(graph, literal(graph, 0, shape.dtype), shape.dims));
  }
  return gradients;
}

}  // namespace meshmul::graph
