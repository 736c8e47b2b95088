#include <list>

#include "compile/plan.hpp"

namespace meshmul::compile {
namespace {

/// The first and the last instruction that touch a buffer.
struct Life {
  int first = -1, last = -1;
};

std::vector<Life> find_lives(const Plan& plan) {
  std::vector<Life> lives(plan.buffers.size());
  std::vector<const Exchange*> exchanges(plan.exchanges);
  for (int now = 0; now < std::ssize(plan.instructions); ++now) {
    const auto touch = [&](int buffer) {
      lives[buffer] = {lives[buffer].first < 0 ? now : lives[buffer].first, now};
    };
    const Instruction& instruction = plan.instructions[now];
    if (const auto* launch = std::get_if<Launch>(&instruction)) {
      touch(launch->c.buffer);
      for (const Address& read : launch->reads) touch(read.buffer);
    } else if (const auto* clear = std::get_if<Clear>(&instruction)) {
      touch(clear->buffer);
    } else {
      const auto* exchange = std::get_if<Exchange>(&instruction);
      if (exchange != nullptr) exchanges[exchange->number] = exchange;
      for (const Exchange::Move& move :
           (exchange != nullptr ? exchange : exchanges[std::get<Await>(instruction).exchange])
               ->moves) {
        touch(move.from.buffer);
        touch(move.to.buffer);
      }
    }
  }
  return lives;
}

/// Each temporary, in order of birth, takes the lowest gap that holds it. A device has one arena,
/// unless that would be more than it can allocate at once.
void fill_arenas(Plan& plan, const std::vector<Life>& lives) {
  std::vector<int> order;
  for (int buffer = 0; buffer < std::ssize(plan.buffers); ++buffer) {
    if (plan.buffers[buffer].role == Buffer::Role::temporary) order.push_back(buffer);
  }
  std::stable_sort(order.begin(), order.end(),
                   [&](int x, int y) { return lives[x].first < lives[y].first; });
  std::vector<std::list<int>> tenants;  // of each arena, by offset
  const auto moves_in = [&](int number) {
    Buffer& buffer = plan.buffers[number];
    Plan::Arena& arena = plan.arenas[buffer.arena];

    std::list<int>& living = tenants[buffer.arena];
    living.remove_if([&](int other) { return lives[other].last < lives[number].first; });
    auto next = living.begin();
    for (buffer.offset = 0;
         next != living.end() && buffer.offset + buffer.bytes > plan.buffers[*next].offset; ++next)
      buffer.offset = round_up(plan.buffers[*next].offset + plan.buffers[*next].bytes, 64);
    if (buffer.offset > 0 &&
        buffer.offset + buffer.bytes > backend_of(arena.device).traits().max_buffer_bytes)
      return false;
    living.insert(next, number);
    arena.bytes = std::max(arena.bytes, buffer.offset + buffer.bytes);
    return true;
  };
  std::map<const DeviceState*, std::vector<int>> arenas_of;
  for (const int number : order) {
    Buffer& buffer = plan.buffers[number];
    std::vector<int>& own = arenas_of[&DeviceState::of(buffer.device)];
    for (size_t i = 0;; ++i) {
      if (i == own.size()) {
        own.push_back(static_cast<int>(plan.arenas.size()));
        plan.arenas.push_back({buffer.device, 0});
        tenants.emplace_back();
      }
      buffer.arena = own[i];
      if (moves_in(number)) break;
    }
  }
}

}  // namespace

void plan_buffers(Plan& plan, const std::vector<std::pair<int, int>>& donations) {
  std::vector<bool> is_returned(plan.buffers.size());
  for (const Port& output : plan.outputs) {
    for (const int buffer : output.buffers) {
      is_returned[buffer] = true;
      if (plan.buffers[buffer].role == Buffer::Role::temporary)
        plan.buffers[buffer].role = Buffer::Role::output;
    }
  }
  for (Port& input : plan.inputs) {
    input.is_shared = std::any_of(input.buffers.begin(), input.buffers.end(),
                                  [&](int buffer) { return is_returned[buffer]; });
  }
  const std::vector<Life> lives = find_lives(plan);
  for (const auto& pair : donations) {
    Port& input = plan.inputs[pair.first];
    input.is_consumed = true;
    for (size_t position = 0; position < input.buffers.size() && !input.is_shared; ++position) {
      const int old = input.buffers[position];
      const int fresh = plan.outputs[pair.second].buffers[position];
      const int written = lives[fresh].first;
      if (plan.buffers[fresh].role != Buffer::Role::output || written < 0) continue;
      const auto* launch = std::get_if<Launch>(&plan.instructions[written]);
      const bool is_in_place =
          launch != nullptr &&
          std::count(launch->may_overwrite.begin(), launch->may_overwrite.end(), old) > 0;
      if (lives[old].last < written || (lives[old].last == written && is_in_place))
        plan.buffers[fresh].may_replace = old;
    }
  }
  fill_arenas(plan, lives);
}

}  // namespace meshmul::compile
