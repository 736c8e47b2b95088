// Where the tensor cores find their elements, from the PTX manual. `check_layouts.cpp` compares
// these with CuTe's.
#pragma once

#include <cstdint>

namespace model {

struct Position {
  int line, other;  ///< a row of A or C or a column of B; and k, or C's column
};

/// Of a lane's `i`th element in an mma with 16 rows and 8 columns, where `packed` share a register.
constexpr Position a_position(int lane, int i, int packed) {
  return {lane / 4 + i / packed % 2 * 8, (i / packed / 2 * 4 + lane % 4) * packed + i % packed};
}
constexpr Position b_position(int lane, int i, int packed) {
  return {lane / 4, (i / packed * 4 + lane % 4) * packed + i % packed};
}
/// In a wgmma too, where i goes on through further groups of 8 columns.
constexpr Position c_position(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2};
}

/// Bits 7 to 9 of a shared address flip its bits 4 to 6.
constexpr unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

/// Of one 16-bit element of a wgmma operand with the 128-byte swizzle.
constexpr unsigned address_in(std::uint64_t descriptor, bool is_along_depth, int line, int k) {
  const auto field = [&](int shift) {
    return static_cast<unsigned>(descriptor >> shift & 0x3fff) << 4;
  };
  const unsigned start = field(0);
  const unsigned leading = field(16);
  const unsigned stride = field(32);
  return swizzled(is_along_depth
                      ? start + line / 8 * stride + line % 8 * 128 + k * 2
                      : start + line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128);
}

/// What the model's driver puts in a CUtensorMap.
struct TensorMap {
  char* data;
  std::uint64_t flags;
  std::uint64_t extents[3], strides[3];
  std::uint32_t box[3];
};

}  // namespace model
