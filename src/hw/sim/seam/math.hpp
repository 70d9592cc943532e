#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

std::uint16_t round_to_bfloat16(float value);
std::uint16_t round_to_float16(float value);
float widen_float16(std::uint16_t bits);

inline float widen_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

}  // namespace sim

float exp2(float x);
float log2(float x);
float tanh(float x);
float reciprocal(float x);

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float max(float a, float b) { return a > b || __builtin_isnan(b) != 0 ? a : b; }

template <class Element>
std::uint32_t pack(float low, float high) {
  static_assert(std::is_same_v<Element, BFloat16> || std::is_same_v<Element, Float16>);
  constexpr auto kRound =
      std::is_same_v<Element, BFloat16> ? sim::round_to_bfloat16 : sim::round_to_float16;
  return kRound(low) | std::uint32_t{kRound(high)} << 16;
}

template <class Element>
Array<float, 2> unpack(std::uint32_t pair) {
  static_assert(std::is_same_v<Element, BFloat16> || std::is_same_v<Element, Float16>);
  constexpr auto kWiden =
      std::is_same_v<Element, BFloat16> ? sim::widen_bfloat16 : sim::widen_float16;
  return {kWiden(static_cast<std::uint16_t>(pair)), kWiden(static_cast<std::uint16_t>(pair >> 16))};
}

inline int lowest_bit(std::uint32_t bits) { return std::countr_zero(bits); }
inline int count_bits(std::uint32_t bits) { return std::popcount(bits); }

std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector);

}  // namespace tilesieve::hw
