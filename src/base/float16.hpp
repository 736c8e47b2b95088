// Conversions between float and the 16-bit floats, free of branches so that loops vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace meshmul {

inline float f16_bits_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  const std::uint32_t rebiased =
      (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
  const auto value = magnitude < 0x400 ? std::bit_cast<std::uint32_t>(subnormal) : rebiased;
  return std::bit_cast<float>(value | (bits & 0x8000U) << 16);
}

inline std::uint16_t float_to_f16_bits(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as f16 subnormals are, so the addition does the rounding.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) & 0x7ffU;
  std::uint32_t result = magnitude < 0x38800000 ? subnormal : normal;
  result = magnitude >= 0x47800000 ? 0x7c00 : result;
  result = magnitude > 0x7f800000 ? 0x7e00 : result;
  return static_cast<std::uint16_t>(result | (bits >> 16 & 0x8000));
}

inline float bf16_bits_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline std::uint16_t float_to_bf16_bits(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000;
  return static_cast<std::uint16_t>((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >>
                                    16);
}

/// Narrows so that a second, coarser rounding gives what one rounding would have given.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const bool overshot = std::fabs(nearest) > std::fabs(value);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - (overshot ? 1 : 0)) | 1);
}

}  // namespace meshmul
