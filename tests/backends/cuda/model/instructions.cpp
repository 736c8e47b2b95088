// The model of each instruction. An asynchronous one spoils its destination at once, and does its
// work as late as it may.
#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cuda/kernels/ptx.cuh"
#include "layouts.hpp"
#include "threads.hpp"

namespace meshmul::cuda {
namespace {

using namespace model;

char* shared_at(Block& block, uint address, uint bytes) {
  if (address < shared_start || address - shared_start + bytes > block.shared.size() ||
      address % bytes != 0)
    fault("a shared address is out of bounds or misaligned");
  if (block.running == 0) fault("the shared memory of a block that has ended was used");
  return block.shared.data() + (address - shared_start);
}

Mbarrier& mbarrier_at(Block& block, uint address) {
  shared_at(block, address, 8);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) fault("an mbarrier was used before it was initialised");
  return found->second;
}

void update(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending < 0) fault("too many threads arrived at an mbarrier");
  if (barrier.pending == 0 && barrier.bytes == 0)
    barrier = {barrier.arrivals, barrier.arrivals, 0, barrier.phase ^ 1};
}

/// Calls `visit(shared, global)` for each element of a box, with null for one outside the tensor.
template <class Visit>
void visit_box(const TensorMap& map, std::array<int, 3> corner, Block& block, uint address,
               const Visit& visit) {
  const auto size = static_cast<uint>(map.strides[0]);
  if (address % 1024 != 0) fault("a swizzled box is not aligned to 1,024 bytes");
  for (uint y = 0; y < map.box[1]; ++y) {
    for (uint x = 0; x < map.box[0]; ++x) {
      const std::uint64_t at[] = {corner[0] + x, corner[1] + y, static_cast<uint>(corner[2])};
      const bool is_inside =
          at[0] < map.extents[0] && at[1] < map.extents[1] && at[2] < map.extents[2];
      visit(shared_at(block, swizzled(address + (y * map.box[0] + x) * size), size),
            is_inside ? map.data + at[0] * size + at[1] * map.strides[1] + at[2] * map.strides[2]
                      : nullptr);
    }
  }
}

double value_of(Input input, uint bits) {
  switch (input) {
    case Input::f16: return from_f16(static_cast<ushort>(bits));
    case Input::bf16: return as_float(bits << 16);
    case Input::tf32: return as_float(bits & ~0x1fffU);
    default: return static_cast<signed char>(bits);
  }
}

/// As tensor cores round.
float toward_zero(double sum) {
  const auto nearest = static_cast<float>(sum);
  return std::isfinite(nearest) && std::fabs(nearest) > std::fabs(sum)
             ? as_float(as_uint(nearest) - 1)
             : nearest;
}

void run_wgmma(const Wgmma& wgmma, Block& block, int first_row,
               const std::array<float*, 32>& sums) {
  const auto element = [&](ulong descriptor, bool is_along_depth, int line, int k) {
    ushort bits = 0;
    std::memcpy(&bits, shared_at(block, address_in(descriptor, is_along_depth, line, k), 2), 2);
    return value_of(wgmma.input, bits);
  };
  static double b[16][256];
  static double products[16][256];
  for (int i = 0; i < 16 * wgmma.columns; ++i)
    b[i % 16][i / 16] = element(wgmma.b, wgmma.b_along_depth, i / 16, i % 16);
  for (int row = 0; row < 16; ++row) {
    std::fill_n(products[row], wgmma.columns, 0);
    for (int k = 0; k < 16; ++k) {
      const double a = element(wgmma.a, wgmma.a_along_depth, first_row + row, k);
      for (int column = 0; column < wgmma.columns; ++column)
        products[row][column] += a * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < wgmma.columns / 2; ++i) {
      const Position at = c_position(lane, i);
      sums[lane][i] = toward_zero(products[at.line][at.other] + (wgmma.adds ? sums[lane][i] : 0));
    }
  }
}

}  // namespace

int thread_index() { return self().index; }
uint block_index() { return self().block->index; }
uint block_count() { return grid().blocks; }
uint rank_in_cluster() { return self().block->rank; }
uint shared_base() { return shared_start; }
void sync_block() { sync_some(0, static_cast<int>(grid().threads)); }
void sync_some(int number, int threads) { meet(self().block->barriers[number], threads); }
void sync_warp() { meet(self().warp().meeting, 32); }
void sync_cluster() { meet_cluster(); }

ulong nanoseconds() {
  static ulong now = 0;
  return now += 50'000;
}

uint shuffle_bits(uint bits, int from_lane) {
  struct Offer {
    uint given;
    int from;
    uint got;
  } offer = {bits, from_lane, 0};
  meet_warp(&offer, [](Warp& warp) {
    for (void* lane : warp.offers)
      static_cast<Offer*>(lane)->got =
          static_cast<Offer*>(warp.offers[static_cast<Offer*>(lane)->from % 32])->given;
  });
  return offer.got;
}

uint ballot(bool vote) {
  uint bits = vote ? 1U << thread_index() % 32 : 0;
  meet_warp(&bits, [](Warp& warp) {
    uint all = 0;
    for (void* lane : warp.offers) all |= *static_cast<uint*>(lane);
    for (void* lane : warp.offers) *static_cast<uint*>(lane) = all;
  });
  return bits;
}

void store_shared(uint address, uint word) {
  std::memcpy(shared_at(*self().block, address, 4), &word, 4);
  self().block->is_unfenced[thread_index()] = true;
}

void publish_to_copy_engine() { self().block->is_unfenced[thread_index()] = false; }

void copy_async(uint to, const void* from, int bytes) {
  if (reinterpret_cast<ulong>(from) % 16 != 0 || bytes < 0 || bytes > 16)
    fault("a cp.async is misaligned, or of a wrong size");
  char* target = shared_at(*self().block, to, 16);
  std::memset(target, -1, 16);
  self().copies.open.emplace_back([=] {
    std::memset(target, 0, 16);
    std::memcpy(target, from, bytes);
  });
}

void commit_copies() { self().copies.commit(); }
void finish_copies(int pending) { self().copies.finish_all_but(pending); }

void load_matrices(uint (&to)[4], uint row, bool transposes) {
  struct Offer {
    const char* row;
    uint* to;
  } offer = {shared_at(*self().block, row, 16), to};
  meet_warp(&offer, [transposes](Warp& warp) {
    ushort rows[32][8];
    for (int lane = 0; lane < 32; ++lane)
      std::memcpy(rows[lane], static_cast<Offer*>(warp.offers[lane])->row, 16);
    for (int i = 0; i < 4 * 32; ++i) {
      const int matrix = i / 32;
      const int lane = i % 32;
      const auto at = [&](int column) -> uint {
        return transposes ? rows[8 * matrix + column][lane / 4]
                          : rows[8 * matrix + lane / 4][column];
      };
      static_cast<Offer*>(warp.offers[lane])->to[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1)
                                                                                  << 16;
    }
  });
}

void mma(Input input, void* d, const uint (&a)[4], uint b0, uint b1) {
  struct Offer {
    uint* d;
    const uint* a;
    uint b[2];
  } offer = {static_cast<uint*>(d), a, {b0, b1}};
  meet_warp(&offer, [input](Warp& warp) {
    const int packed = input == Input::tf32 ? 1 : input == Input::i8 ? 4 : 2;
    double rows[16][32];
    double columns[8][32];
    for (int lane = 0; lane < 32; ++lane) {
      const Offer& own = *static_cast<Offer*>(warp.offers[lane]);
      for (int i = 0; i < 4 * packed; ++i) {
        const auto element = [&](const uint* words) {
          return value_of(input, words[i / packed] >> (i % packed * 32 / packed));
        };
        rows[a_position(lane, i, packed).line][a_position(lane, i, packed).other] = element(own.a);
        if (i < 2 * packed)
          columns[b_position(lane, i, packed).line][b_position(lane, i, packed).other] =
              element(own.b);
      }
    }
    for (int i = 0; i < 4 * 32; ++i) {
      const Position at = c_position(i / 4, i % 4);
      double sum = 0;
      for (int k = 0; k < 8 * packed; ++k) sum += rows[at.line][k] * columns[at.other][k];
      uint& word = static_cast<Offer*>(warp.offers[i / 4])->d[i % 4];
      word = input == Input::i8 ? word + static_cast<int>(sum)
                                : as_uint(toward_zero(sum + as_float(word)));
    }
  });
}

void init_barrier(uint barrier, uint arrivals) {
  self().block->mbarriers[barrier] = {static_cast<int>(arrivals), static_cast<int>(arrivals)};
}
void arrive_expecting(uint barrier, uint bytes) {
  update(mbarrier_at(*self().block, barrier), 1, static_cast<int>(bytes));
}
void arrive_at(uint barrier, uint rank) { update(mbarrier_at(cluster().at(rank), barrier), 1, 0); }

void wait_for_phase(uint barrier, uint parity) {
  wait_while(mbarrier_at(*self().block, barrier).phase, parity);
}

void tma_multicast(uint to, const void* map, int x, int y, int z, uint barrier, ushort blocks) {
  const auto& tensor = *static_cast<const TensorMap*>(map);
  const auto bytes = static_cast<int>(tensor.box[0] * tensor.box[1] * tensor.strides[0]);
  if (blocks >> cluster().size() != 0) fault("a multicast names a block outside the cluster");
  for (Block& block : cluster()) {
    if ((blocks >> block.rank & 1) == 0) continue;
    for (int offset = 0; offset < bytes; offset += 128)
      std::memset(shared_at(block, to + offset, 128), -1, 128);
    defer([=, &block, &tensor] {
      visit_box(tensor, {x, y, z}, block, to, [&](char* shared, const char* global) {
        global != nullptr ? std::memcpy(shared, global, tensor.strides[0])
                          : std::memset(shared, 0, tensor.strides[0]);
      });
      update(mbarrier_at(block, barrier), 0, -bytes);
    });
  }
}

void tma_store(const void* map, int x, int y, int z, uint from) {
  Block& block = *self().block;
  const auto warpgroup = block.is_unfenced.begin() + thread_index() / 128 * 128;
  if (std::count(warpgroup, warpgroup + 128, true) > 0)
    fault("the copy engine reads what was written without a proxy fence");
  const auto& tensor = *static_cast<const TensorMap*>(map);
  self().stores.open.emplace_back([=, &block, &tensor] {
    visit_box(tensor, {x, y, z}, block, from, [&](const char* shared, char* global) {
      if (global != nullptr) std::memcpy(global, shared, tensor.strides[0]);
    });
  });
  self().stores.commit();
}

void finish_stores(int pending) { self().stores.finish_all_but(pending); }

void wgmma_fence() {
  meet_warp(nullptr, [](Warp& warp) { warp.is_fenced = true; });
}

void wgmma_commit() {
  meet_warp(nullptr, [](Warp& warp) {
    warp.wgmmas.commit();
    warp.is_fenced = false;
  });
}

void finish_wgmmas(int pending) {
  meet_warp(nullptr, [pending](Warp& warp) { warp.wgmmas.finish_all_but(pending); });
}

void start_wgmma(const Wgmma& wgmma, float* d) {
  meet_warp(d, [&wgmma](Warp& warp) {
    if (!warp.is_fenced) fault("a wgmma has no fence before it");
    if (wgmma.a >> 62 != 1 || wgmma.b >> 62 != 1)
      fault("the model knows only the 128-byte swizzle");
    std::array<float*, 32> sums = {};
    std::transform(warp.offers, warp.offers + 32, sums.begin(),
                   [](void* offer) { return static_cast<float*>(offer); });
    warp.wgmmas.open.emplace_back(std::bind_front(run_wgmma, wgmma, std::ref(*self().block),
                                                  thread_index() / 32 % 4 * 16, sums));
  });
}

}  // namespace meshmul::cuda
