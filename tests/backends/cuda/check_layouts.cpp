// Compares the model's fragments and swizzles, and the kernels' descriptors, with CuTe's. It is a
// program of its own, since CuTe is not installed for the other tests.
#if __has_include(<cute/tensor.hpp>)
#include <cstdio>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
#include <cute/tensor.hpp>

#include "backends/cuda/kernels/slabs.cuh"
#include "layouts.hpp"

namespace {

using namespace cute;

int faults = 0;

void expect(bool holds, const char* what) {
  if (!holds && faults++ < 10) std::printf("differs from CuTe: %s\n", what);
}

/// CuTe maps a thread and a value to a column-major position in a matrix of `lines` rows.
template <class Layout, class Position>
void compare(const char* what, Layout layout, int lines, Position position_of) {
  for (int thread = 0; thread < size<0>(layout); ++thread) {
    for (int i = 0; i < size<1>(layout); ++i) {
      const model::Position at = position_of(thread, i);
      expect(layout(thread, i) == at.line + at.other * lines, what);
    }
  }
}

template <class Instruction>
void compare_mma(int packed) {
  using Traits = MMA_Traits<Instruction>;
  compare("mma's A", typename Traits::ALayout(), 16,
          [=](int lane, int i) { return model::a_position(lane, i, packed); });
  compare("mma's B", typename Traits::BLayout(), 8,
          [=](int lane, int i) { return model::b_position(lane, i, packed); });
  compare("mma's C", typename Traits::CLayout(), 16, model::c_position);
}

/// Four slabs, as CuTe lays them out.
template <bool is_along_depth, class Layout>
void compare_slabs(Layout layout) {
  alignas(1024) static half_t memory[256 * 64];
  const auto slabs = make_tensor(make_smem_ptr(memory), layout);
  for (int part = 0; part < 4; ++part) {
    const std::uint64_t ours = meshmul::cuda::describe_part<is_along_depth>(0, part);
    for (int i = 0; i < 256 * 16; ++i) {
      const int line = i / 16;
      const int k = 16 * part + i % 16;
      const auto address = static_cast<unsigned>(2 * (&slabs(line, k) - memory));
      expect(model::address_in(ours, is_along_depth, line, i % 16) == address, "a wgmma's operand");
      const int inner = is_along_depth ? k : line % 64;
      expect(line / 64 * 8192 +
                     meshmul::cuda::chunk_offset(is_along_depth ? line % 64 : k, inner / 8) +
                     inner % 8 * 2 ==
                 address,
             "a slab");
    }
    // The start address needs a GPU, so only the other fields are compared.
    constexpr auto major = is_along_depth ? GMMA::Major::K : GMMA::Major::MN;
    const std::uint64_t theirs = SM90::GMMA::make_gmma_desc<major>(
                                     local_tile(slabs, Shape<_256, _16>(), make_coord(0, part)))
                                     .desc_;
    expect(theirs >> 14 == ours >> 14, "a descriptor");
  }
}

}  // namespace

int main() {
  compare_mma<SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_mma<SM80_16x8x32_S32S8S8S32_TN>(4);
  compare("wgmma's C", SM90::GMMA::CLayout_64x256(), 64, [](int thread, int i) {
    const model::Position at = model::c_position(thread % 32, i);
    return model::Position{thread / 32 * 16 + at.line, at.other};
  });
  compare_slabs<true>(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>(), Shape<_256, _64>()));
  compare_slabs<false>(tile_to_shape(GMMA::Layout_MN_SW128_Atom<half_t>(), Shape<_256, _64>(),
                                     cute::Step<_2, _1>()));
  std::printf("%d differences from CuTe\n", faults);
  return faults == 0 ? 0 : 1;
}
#endif
