// CUDA's threads as fibers. One cluster runs at a time. Its warps take turns in a shuffled order,
// each running as far ahead as it can, so that a missing barrier gives a wrong result.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace model {

/// Counts those who arrive, and ends a generation when all have.
struct Meeting {
  int arrived = 0;
  unsigned generation = 0;
};

struct Mbarrier {
  int arrivals = 0, pending = 0, bytes = 0;
  unsigned phase = 0;
};

/// Effects that have been started, and happen only when they are waited for.
struct Groups {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;

  void commit();
  void finish_all_but(std::size_t pending);
};

struct Warp {
  Meeting meeting;
  void* offers[32] = {};
  Groups wgmmas;
  bool is_fenced = false;
};

struct Block {
  unsigned index = 0, rank = 0;
  int running = 0;
  std::vector<char> shared;
  Meeting barriers[16];
  std::vector<Warp> warps;
  std::map<unsigned, Mbarrier> mbarriers;
  /// Threads that have written shared memory since their last fence for the copy engine.
  std::vector<bool> is_unfenced;
};

struct Thread {
  int index = 0;
  Block* block = nullptr;
  Groups copies, stores;

  Warp& warp() const { return block->warps[index / 32]; }
};

struct Grid {
  unsigned blocks, threads, shared_bytes, cluster_size;
};

/// Dynamic shared memory starts here, which is not aligned for a swizzle.
inline constexpr unsigned shared_start = 1152;

/// Returns what went wrong, or nothing.
std::string run_grid(const Grid& grid, const std::function<void()>& kernel);

// The rest is for the running thread.

Thread& self();
const Grid& grid();
std::vector<Block>& cluster();

/// Ends the launch.
[[noreturn]] void fault(const std::string& cause);
void wait_while(const unsigned& word, unsigned value);
void meet(Meeting& meeting, int count);
void meet_cluster();
/// The last lane to arrive calls `work`, which finds each lane's offer in the warp.
void meet_warp(void* offer, const std::function<void(Warp&)>& work);
/// Runs at some later time, at the latest when every thread is waiting.
void defer(std::function<void()> effect);

}  // namespace model
