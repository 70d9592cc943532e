// The mathematical functions and intrinsics that the host's library lacks. The fast ones are exact.
#pragma once

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <bit>
#include <cstdint>
#include <type_traits>

#include "hw/sim/seam/math.hpp"

// glibc declares some of these names and defines none, so they must be macros.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define rsqrtf __frsqrt_rn
#define rsqrt tilesieve::hw::sim::cuda::reciprocal_root

namespace tilesieve::hw::sim::cuda {

template <class T>
auto reciprocal_root(T x) {
  return 1 / sqrt(x);
}

// CUDA's conversions saturate, and turn NaN into zero.
template <class Integer>
Integer saturated(double x) {
  constexpr double kLeast = std::is_signed_v<Integer> ? INT_MIN : 0;
  constexpr double kMost = std::is_signed_v<Integer> ? INT_MAX : UINT_MAX;
  return x != x ? 0 : static_cast<Integer>(clamp_to(x, kLeast, kMost));
}

}  // namespace tilesieve::hw::sim::cuda

// Both pass over a NaN.
template <class A, class B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
constexpr auto min(A a, B b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
constexpr auto max(A a, B b) {
  return a < b || a != a ? b : a;
}

inline float __frsqrt_rn(float x) { return 1 / sqrtf(x); }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float normcdff(float x) { return 0.5F * erfcf(-x * 0.70710678F); }

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
inline float __int2float_rn(int x) { return static_cast<float>(x); }
inline float __uint2float_rn(unsigned x) { return static_cast<float>(x); }

#define TS_SIM_ROUNDING(mode, round)                                \
  inline int __float2int_##mode(float x) {                          \
    return tilesieve::hw::sim::cuda::saturated<int>(round(x));      \
  }                                                                 \
  inline unsigned __float2uint_##mode(float x) {                    \
    return tilesieve::hw::sim::cuda::saturated<unsigned>(round(x)); \
  }
TS_SIM_ROUNDING(rn, rintf)
TS_SIM_ROUNDING(rz, truncf)
TS_SIM_ROUNDING(rd, floorf)
TS_SIM_ROUNDING(ru, ceilf)

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __clzll(unsigned long long x) { return std::countl_zero(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return static_cast<int>(std::int64_t{a} * b >> 32); }
inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t{a} * b >> 32; }

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  return tilesieve::hw::permute_bytes(low, high, selector);
}
