#include "threads.hpp"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>

// Saves the callee's registers on one stack, and takes them from another. It is far quicker than
// swapcontext, which makes a system call.
extern "C" void model_switch_stacks(void** save, void* load);
asm(R"(.text
.globl model_switch_stacks
.hidden model_switch_stacks
model_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

// These are null unless AddressSanitizer is in the process.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, std::size_t);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, std::size_t*);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace model {
namespace {

constexpr std::size_t stack_bytes = 128 << 10;

struct Stack {
  void* pointer = nullptr;
  const void* bottom = nullptr;
  std::size_t size = 0;
};

/// It runs one thread after another, and never returns.
struct Fiber {
  std::unique_ptr<char[]> memory{new char[stack_bytes]};
  Stack stack;
  Thread thread;
  const unsigned* watched = nullptr;
  unsigned value = 0;
  bool is_done = false;
};

struct Machine {
  Grid grid = {};
  const std::function<void()>* kernel = nullptr;
  std::vector<Block> cluster;
  Meeting cluster_meeting;
  std::vector<std::unique_ptr<Fiber>> fibers;
  Fiber* running = nullptr;
  Stack scheduler;
  std::vector<std::function<void()>> deferred;
  std::minstd_rand random;
  std::string fault;
};

Machine& machine = *new Machine;

/// What a fault throws, up to the fiber's or the scheduler's top.
struct Stop {};

void switch_stacks(Stack& from, const Stack& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack, to.bottom, to.size);
  model_switch_stacks(&from.pointer, to.pointer);
  const bool came_from_scheduler = &from != &machine.scheduler;
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack,
                                    came_from_scheduler ? &machine.scheduler.bottom : nullptr,
                                    came_from_scheduler ? &machine.scheduler.size : nullptr);
}

void fiber_main() {
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(nullptr, &machine.scheduler.bottom, &machine.scheduler.size);
  for (Fiber& fiber = *machine.running;; switch_stacks(fiber.stack, machine.scheduler)) {
    try {
      (*machine.kernel)();
      if (!fiber.thread.stores.committed.empty())
        fault("a block ended while the copy engine could still read its shared memory");
    } catch (const Stop&) {  // NOLINT(bugprone-empty-catch)
    }
    fiber.is_done = true;
    --fiber.thread.block->running;
  }
}

std::unique_ptr<Fiber> make_fiber() {
  auto fiber = std::make_unique<Fiber>();
  // Six registers, the entry, and a return address that leaves the stack aligned as after a call.
  void** top = reinterpret_cast<void**>(fiber->memory.get() + stack_bytes) - 8;
  std::fill_n(top, 8, nullptr);
  top[6] = reinterpret_cast<void*>(&fiber_main);
  fiber->stack = {static_cast<void*>(top), fiber->memory.get(), stack_bytes};
  return fiber;
}

void resume(Fiber& fiber) {
  machine.running = &fiber;
  fiber.watched = nullptr;
  switch_stacks(machine.scheduler, fiber.stack);
}

/// Whether any of its lanes could run.
bool run_warp(std::size_t first, std::size_t count) {
  bool has_moved = false;
  for (bool goes_on = true; goes_on && machine.fault.empty(); has_moved = has_moved || goes_on) {
    goes_on = false;
    const std::size_t start = machine.random() % count;
    for (std::size_t lane = 0; lane < count; ++lane) {
      Fiber& fiber = *machine.fibers[first + (start + lane) % count];
      if (fiber.is_done || (fiber.watched != nullptr && *fiber.watched == fiber.value)) continue;
      resume(fiber);
      goes_on = true;
    }
  }
  return has_moved;
}

void start_cluster(unsigned first_block) {
  const Grid& grid = machine.grid;
  machine.cluster.assign(grid.cluster_size, {});
  machine.cluster_meeting = {};
  for (unsigned rank = 0; rank < grid.cluster_size; ++rank) {
    Block& block = machine.cluster[rank];
    block.index = first_block + rank;
    block.rank = rank;
    block.running = static_cast<int>(grid.threads);
    block.shared.assign(grid.shared_bytes, -1);
    block.warps.resize((grid.threads + 31) / 32);
    block.is_unfenced.resize(grid.threads);
    for (unsigned i = 0; i < grid.threads; ++i) {
      if (machine.fibers.size() <= rank * grid.threads + i) machine.fibers.push_back(make_fiber());
      Fiber& fiber = *machine.fibers[rank * grid.threads + i];
      fiber.thread.index = static_cast<int>(i);
      fiber.thread.block = &block;
      fiber.thread.copies.committed.clear();
      fiber.is_done = false;
    }
  }
}

void run_cluster() {
  std::vector<std::size_t> warps;
  for (std::size_t first = 0; first < machine.grid.cluster_size * machine.grid.threads; first += 32)
    warps.push_back(first);
  const auto is_running = [](const Block& block) { return block.running > 0; };
  while (machine.fault.empty() &&
         (std::any_of(machine.cluster.begin(), machine.cluster.end(), is_running) ||
          !machine.deferred.empty())) {
    std::shuffle(warps.begin(), warps.end(), machine.random);
    bool has_moved = false;
    for (const std::size_t first : warps)
      has_moved = run_warp(first, std::min(32U, machine.grid.threads)) || has_moved;
    if (!has_moved && machine.deferred.empty()) fault("deadlock");
    if (machine.deferred.empty() || (has_moved && machine.random() % 2 == 0)) continue;
    std::swap(machine.deferred.back(),
              machine.deferred[machine.random() % machine.deferred.size()]);
    machine.deferred.back()();
    machine.deferred.pop_back();
  }
}

}  // namespace

void Groups::commit() { committed.push_back(std::exchange(open, {})); }

void Groups::finish_all_but(std::size_t pending) {
  for (; committed.size() > pending; committed.pop_front()) {
    for (const auto& effect : committed.front()) effect();
  }
}

std::string run_grid(const Grid& grid, const std::function<void()>& kernel) {
  machine.grid = grid;
  machine.kernel = &kernel;
  try {
    for (unsigned block = 0; block < grid.blocks && machine.fault.empty();
         block += grid.cluster_size) {
      start_cluster(block);
      run_cluster();
    }
  } catch (const Stop&) {  // NOLINT(bugprone-empty-catch)
  }
  if (!machine.fault.empty()) {
    machine.fibers.clear();
    machine.deferred.clear();
  }
  return std::exchange(machine.fault, "");
}

Thread& self() { return machine.running->thread; }
const Grid& grid() { return machine.grid; }
std::vector<Block>& cluster() { return machine.cluster; }

void fault(const std::string& cause) {
  if (machine.fault.empty()) machine.fault = cause;
  throw Stop();
}

void wait_while(const unsigned& word, unsigned value) {
  if (word != value) return;
  Fiber& fiber = *machine.running;
  fiber.watched = &word;
  fiber.value = value;
  switch_stacks(fiber.stack, machine.scheduler);
}

void meet(Meeting& meeting, int count) {
  if (++meeting.arrived < count) return wait_while(meeting.generation, meeting.generation);
  meeting = {0, meeting.generation + 1};
}

void meet_cluster() {
  meet(machine.cluster_meeting, static_cast<int>(machine.grid.cluster_size * machine.grid.threads));
}

void meet_warp(void* offer, const std::function<void(Warp&)>& work) {
  Warp& warp = self().warp();
  warp.offers[self().index % 32] = offer;
  if (warp.meeting.arrived == 31) work(warp);
  meet(warp.meeting, 32);
}

void defer(std::function<void()> effect) { machine.deferred.push_back(std::move(effect)); }

}  // namespace model
