#include "compile/compiler.hpp"

#include "base/text.hpp"
#include "base/warnings.hpp"
#include "compile/passes.hpp"
#include "io/cache_entries.hpp"
#include "meshmul/error.hpp"

namespace meshmul::compile {
namespace {

/// The first mesh of the committed inputs; else the largest among the outputs and constraints.
std::optional<Mesh> named_mesh(const Request& request) {
  std::optional<Mesh> mesh;
  for (const InputRequest& input : request.inputs) {
    if (input.is_committed) return input.format.sharding()->mesh();
  }
  const auto consider = [&](const Format& format) {
    if (format.sharding() && (!mesh || format.sharding()->mesh().size() > mesh->size()))
      mesh = format.sharding()->mesh();
  };
  for (const Format& format : request.outputs) consider(format);
  for (const Node& node : request.graph.nodes) consider(node.format);
  return mesh;
}

void check_donation(const Request& request, size_t input) {
  const Graph& graph = request.graph;
  const Format& format = request.inputs[input].format;
  std::string fault;
  for (size_t output = 0; output < request.outputs.size(); ++output) {
    if (graph[graph.outputs[output]].shape != graph[graph.parameters[input]].shape) continue;
    const bool is_auto = request.outputs[output].is_auto();
    if (format.is_auto() ? is_auto : format.layout() || !is_auto) return;
    fault = concat("jit: argument ", input, " is donated to result ", output, ", but only the ",
                   is_auto ? "result" : "argument",
                   "'s layout is AUTO, so the two may differ; use Format(Layout.AUTO) in ",
                   is_auto ? "in_shardings" : "out_shardings", " too");
  }
  if (!fault.empty()) throw ValueError(fault);
}

std::vector<std::pair<int, int>> pair_donations(const Request& request, const Plan& plan) {
  std::vector<std::pair<int, int>> pairs;
  std::vector<bool> is_taken(plan.outputs.size());
  for (int input = 0; input < std::ssize(plan.inputs); ++input) {
    if (!request.inputs[input].is_donated) continue;
    const Port& from = plan.inputs[input];
    std::string reason = "no result of that shape and type is left for it";
    for (int output = 0; output < std::ssize(plan.outputs) && !reason.empty(); ++output) {
      const Port& to = plan.outputs[output];
      if (is_taken[output] || to.shape != from.shape) continue;
      reason = concat("it has ", from.format, ", and result ", output, " has ", to.format);
      if (from.format.layout() != to.format.layout() ||
          !equivalent(*from.format.sharding(), *to.format.sharding(), from.shape.dims))
        continue;
      pairs.emplace_back(input, output);
      is_taken[output] = true;
      reason.clear();
    }
    if (!reason.empty())
      warn(concat("the donated argument ", input, ", ", from.shape,
                  ", is not usable and stays alive: ", reason));
  }
  return pairs;
}

/// The fingerprint has all that the processes must agree on, and none of what may differ between
/// them.
void note_network(Plan& plan, const Graph& graph) {
  Key key;
  for (const Instruction& instruction : plan.instructions) {
    const auto* exchange = std::get_if<Exchange>(&instruction);
    for (const Exchange::Move& move :
         exchange != nullptr ? std::span(exchange->moves) : std::span<const Exchange::Move>()) {
      const Device& sender = plan.buffers[move.from.buffer].device;
      const Device& receiver = plan.buffers[move.to.buffer].device;
      if (backend::network_between(sender, receiver) == nullptr) continue;
      plan.network = backend::network_between(sender, receiver);
      key.insert(key.end(), {sender.id(), receiver.id(), move.bytes});
    }
  }
  if (plan.network == nullptr) return;
  Graph bare = graph;
  for (Node& node : bare.nodes) {
    append(key, layout_of(node).major_to_minor());
    for (const Dims& split : ShardingState::of(sharding_of(node)).splits) append(key, split);
    node.format = {};
  }
  append(key, bare);
  plan.fingerprint =
      std::stoull(digest({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)}),
                  nullptr, 16);
  plan.signature = "a program";
  for (const auto& [word, ports] :
       {std::pair(" from", &plan.inputs), std::pair(" to", &plan.outputs)}) {
    plan.signature += word;
    for (const Port& port : *ports) plan.signature += concat(' ', port.shape);
  }
}

}  // namespace

void check(const Request& request) {
  const InputRequest* first = nullptr;
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    const InputRequest& input = request.inputs[i];
    if (input.is_donated) check_donation(request, i);
    if (!input.is_committed) continue;
    if (first == nullptr) first = &input;
    if (!same_devices(first->format.sharding()->mesh(), input.format.sharding()->mesh())) {
      throw ValueError(concat("the arguments are committed to different devices: one has ",
                              *first->format.sharding(), ", and another ", *input.format.sharding(),
                              "; move one with device_put"));
    }
  }
}

Plan compile(const Request& request) {
  const std::optional<Mesh> named = named_mesh(request);
  const Mesh unnamed = SingleDeviceSharding(request.default_device).mesh();
  const Mesh mesh = named.value_or(unnamed);
  Graph graph = extract(request.graph, request.graph.parameters, request.graph.outputs);
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    Node& node = graph.nodes[graph.parameters[i]];
    const Format& format = request.inputs[i].format;
    node.format =
        Format(format.layout().value_or(Layout::row_major(static_cast<int>(node.shape.rank()))),
               format.sharding().value_or(replicated(mesh)));
  }
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    Value& output = graph.outputs[i];
    const Shape shape = graph[output].shape;
    output = graph.add({.kind = Kind::result,
                        .shape = shape,
                        .inputs = {output},
                        .equation = graph::identity_equation(shape.dims),
                        .format = request.outputs[i],
                        .is_weak = graph[output].is_weak});
  }
  graph = assign_layouts(partition(graph, mesh, request.host));
  Plan plan = lower(graph);
  note_network(plan, graph);
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    // An uncommitted argument that is only passed through has not joined the others' devices.
    const Mesh& own = plan.outputs[i].format.sharding()->mesh();
    const auto is_own = [&](const InputRequest& input) {
      return !input.is_committed && input.format.sharding() &&
             input.format.sharding()->mesh() == own;
    };
    const bool stayed_behind =
        (own == unnamed || std::any_of(request.inputs.begin(), request.inputs.end(), is_own)) &&
        own != mesh && !request.outputs[i].sharding();
    plan.outputs[i].is_committed = named && !stayed_behind;
  }
  plan_buffers(plan, pair_donations(request, plan));
  return plan;
}

}  // namespace meshmul::compile
