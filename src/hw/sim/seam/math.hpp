#pragma once

#include <bit>
#include <cstdint>

#include "core/float16.hpp"
#include "hw/types.hpp"

namespace tilesieve::hw {

float exp2(float x);
float log2(float x);
float tanh(float x);
float reciprocal(float x);

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float max(float a, float b) { return a > b || __builtin_isnan(b) != 0 ? a : b; }
inline float saturate(float x) { return min_of(max(x, 0), 1.0F); }
inline int max_of_three(int a, int b, int c) { return max_of(a, max_of(b, c)); }
inline int zero_after(float x) { return x < 0 ? 1 : 0; }

inline void set_to_sum_if(std::uint32_t condition, float& x, float a, float b) {
  if (condition != 0) x = a + b;
}

template <class Element>
std::uint32_t pack(float low, float high) {
  return from_float<Element>(low).bits | std::uint32_t{from_float<Element>(high).bits} << 16;
}

template <class Element>
Array<float, 2> unpack(std::uint32_t pair) {
  return {to_float(Element{static_cast<std::uint16_t>(pair)}),
          to_float(Element{static_cast<std::uint16_t>(pair >> 16)})};
}

template <class Element>
std::uint32_t larger_magnitudes(std::uint32_t a, std::uint32_t b) {
  constexpr std::uint32_t kSigns = 0x80008000;
  const auto x = unpack<Element>(a & ~kSigns);
  const auto y = unpack<Element>(b & ~kSigns);
  return pack<Element>(max(x[0], y[0]), max(x[1], y[1])) | ((a ^ b) & kSigns);
}

inline int count_bits(std::uint32_t bits) { return std::popcount(bits); }

std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector);

}  // namespace tilesieve::hw
