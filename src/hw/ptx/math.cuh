// Arithmetic that has an instruction of its own. The approximate calls flush subnormals to zero.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "hw/types.hpp"

namespace tilesieve::hw {

// Relative error 2^-22.
TS_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Absolute error 2^-22 near 1, relative error 2^-22 elsewhere.
TS_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Relative error 2^-11.
TS_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Relative error 2^-23.
TS_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TS_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// Passes over a NaN.
TS_DEVICE float max(float a, float b) { return fmaxf(a, b); }

// Into [0, 1], on the floating-point pipe. NaN becomes 0.
TS_DEVICE float saturate(float x) { return __saturatef(x); }

TS_DEVICE int max_of_three(int a, int b, int c) { return __vimax3_s32(a, b, c); }

// Zero, but not before `x` is known: what uses it stays behind x's arithmetic. `x` is a result of
// arithmetic, and not negative.
TS_DEVICE int zero_after(float x) { return static_cast<int>(__float_as_uint(x) >> 31); }

// x = a + b if `condition` is not 0. Unlike a select, it runs on the floating-point pipe.
TS_DEVICE void set_to_sum_if(std::uint32_t condition, float& x, float a, float b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p add.f32 %0, %2, %3; }"
      : "+f"(x)
      : "r"(condition), "f"(a), "f"(b));
}

// Rounds two numbers to nearest even; `low` takes the lower address.
template <class Element>
TS_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<Element, Float16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Element>
TS_DEVICE Array<float, 2> unpack(std::uint32_t pair) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    static_assert(std::is_same_v<Element, Float16>);
    const float2 wide = __half22float2(reinterpret_cast<const __half2&>(pair));
    return {wide.x, wide.y};
  }
}

// For each half of two pairs, the larger magnitude, with either sign. Passes over a NaN. It needs
// compute capability 8.6.
template <class Element>
TS_DEVICE std::uint32_t larger_magnitudes(std::uint32_t a, std::uint32_t b) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    static_assert(std::is_same_v<Element, Float16>);
    asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

TS_DEVICE int count_bits(std::uint32_t bits) { return __popc(bits); }

// Byte i of the result is the byte of (high:low) that nibble i of `selector` names, from 0 to 7.
TS_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                      std::uint32_t selector) {
  return __byte_perm(low, high, selector);
}

}  // namespace tilesieve::hw
