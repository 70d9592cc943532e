// Conversions between fp32 and the storage types, on the host. Written so that loops vectorise.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve {

inline float to_float(float value) { return value; }

inline float to_float(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

inline float to_float(Float16 value) {
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  const std::uint32_t normal = (magnitude << 13) + (rebias << 23);
  const auto subnormal =
      std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t is_subnormal = magnitude < 0x400U ? ~0U : 0U;
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (value.bits & 0x8000U) << 16);
}

// Rounds to nearest even.
template <class Element>
Element from_float(float value);

template <>
inline float from_float<float>(float value) {
  return value;
}

template <>
inline BFloat16 from_float<BFloat16>(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t rounded = is_nan ? 0x7FFF0000U : bits + 0x7FFFU + (bits >> 16 & 1U);
  return {static_cast<std::uint16_t>(rounded >> 16)};
}

template <>
inline Float16 from_float<Float16>(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return {0x7FFF};
  // Sums with 0.5 are multiples of 2^-24, as fp16's subnormal numbers are.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  const std::uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xFFFU + (bits >> 13 & 1U)) >> 13;
  const std::uint32_t rounded = magnitude < 0x38800000U ? subnormal : min_of(normal, 0x7C00U);
  return {static_cast<std::uint16_t>(rounded | (bits >> 16 & 0x8000U))};
}

}  // namespace tilesieve
