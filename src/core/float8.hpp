// Conversions between fp32 and the 8-bit formats, in plain arithmetic.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/float16.hpp"

namespace tilesieve {

template <class Format>
inline constexpr float kLargestFloat8 = std::is_same_v<Format, Float8E4M3> ? 448 : 57344;

// Both formats are fp16 with bits left out.
inline float to_float(Float8E5M2 value) {
  return to_float(Float16{static_cast<std::uint16_t>(value.bits << 8)});
}

inline float to_float(Float8E4M3 value) {
  const unsigned magnitude = value.bits & 0x7FU;
  const unsigned wide = (value.bits & 0x80U) << 8 | (magnitude == 0x7FU ? 0x7E00U : magnitude << 7);
  return to_float(Float16{static_cast<std::uint16_t>(wide)}) * 256;
}

// Rounds to nearest even and saturates, infinities too. NaN stays NaN.
template <class Format>
TS_HOST_DEVICE Format to_float8(float value) {
  constexpr bool kE4M3 = std::is_same_v<Format, Float8E4M3>;
  constexpr int kDropped = kE4M3 ? 20 : 21;  // of fp32's 23 fraction bits
  constexpr std::uint32_t kRebias = (127 - (kE4M3 ? 7 : 15)) << 23;
  constexpr std::uint32_t kSmallestNormal = kRebias + (1U << 23);
  // Sums with this number are multiples of the format's smallest subnormal.
  constexpr std::uint32_t kRounder = kSmallestNormal + (kDropped << 23);

  const auto bits = same_bits<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return {0x7F};
  const std::uint32_t magnitude =
      min_of(bits & 0x7FFFFFFFU, same_bits<std::uint32_t>(kLargestFloat8<Format>));
  const std::uint32_t subnormal =
      same_bits<std::uint32_t>(same_bits<float>(magnitude) + same_bits<float>(kRounder)) - kRounder;
  const std::uint32_t half_unit = (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1U);
  const std::uint32_t normal = (magnitude - kRebias + half_unit) >> kDropped;
  return {static_cast<std::uint8_t>((magnitude < kSmallestNormal ? subnormal : normal) |
                                    (bits >> 24 & 0x80U))};
}

// Calls `visit` with a value of the storage type of `dtype`, which is e4m3 or e5m2.
template <class Visit>
auto with_float8_element(DType dtype, Visit visit) {
  if (dtype == DType::kFloat8E4M3) return visit(Float8E4M3{});
  return visit(Float8E5M2{});
}

}  // namespace tilesieve
