// fp16 and bf16, alone and in pairs. Arithmetic goes through fp32.
#pragma once

#include <concepts>
#include <type_traits>

#include "core/float16.hpp"
#include "intrinsics.h"
#include "vectors.h"

namespace tilesieve::hw::sim::cuda {

template <class Format>
struct Half {
  Half() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Half(Number value) : stored(from_float<Format>(static_cast<float>(value))) {}
  operator float() const { return to_float(stored); }

  Format stored;
};

template <class Format>
struct alignas(4) HalfPair {
  HalfPair() = default;
  HalfPair(Half<Format> x, Half<Format> y) : x(x), y(y) {}

  Half<Format> x, y;
};

#define TS_SIM_HALF_OPERATOR(op)                                            \
  template <class F>                                                        \
  Half<F> operator op(Half<F> a, Half<F> b) {                               \
    return float(a) op float(b);                                            \
  }                                                                         \
  template <class F>                                                        \
  HalfPair<F> operator op(HalfPair<F> a, HalfPair<F> b) {                   \
    return {a.x op b.x, a.y op b.y};                                        \
  }                                                                         \
  template <class F>                                                        \
  Half<F>& operator op## = (Half<F> & a, std::type_identity_t<Half<F>> b) { \
    return a = a op b;                                                      \
  }                                                                         \
  template <class F>                                                        \
  HalfPair<F>& operator op## = (HalfPair<F> & a, HalfPair<F> b) {           \
    return a = a op b;                                                      \
  }
TS_SIM_HALF_OPERATOR(+)
TS_SIM_HALF_OPERATOR(-)
TS_SIM_HALF_OPERATOR(*)
TS_SIM_HALF_OPERATOR(/)

template <class F>
Half<F> operator-(Half<F> a) {
  return -float(a);
}

template <class F>
HalfPair<F> operator-(HalfPair<F> a) {
  return {-a.x, -a.y};
}

}  // namespace tilesieve::hw::sim::cuda

#define TS_SIM_HALF_UNARY(H, H2, name, pair_name, result) \
  inline H name(H value) {                                \
    const float a = value;                                \
    return result;                                        \
  }                                                       \
  inline H2 pair_name(H2 a) { return {name(a.x), name(a.y)}; }

#define TS_SIM_HALF_BINARY(H, H2, name, result) \
  inline H name(H a, H b) { return result; }    \
  inline H2 name##2(H2 a, H2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }

// `word` is the format's name within those of its conversions.
#define TS_SIM_HALF_FUNCTIONS(H, H2, word)                                                       \
  inline H __float2##word(float x) { return x; }                                                 \
  inline H __float2##word##_rn(float x) { return x; }                                            \
  inline H __int2##word##_rn(int x) { return x; }                                                \
  inline float __##word##2float(H x) { return x; }                                               \
  inline int __##word##2int_rn(H x) { return __float2int_rn(x); }                                \
  inline H2 make_##word##2(H x, H y) { return {x, y}; }                                          \
  inline H2 __halves2##word##2(H x, H y) { return {x, y}; }                                      \
  inline H2 __##word##2##word##2(H x) { return {x, x}; }                                         \
  inline H2 __float2##word##2_rn(float x) { return {x, x}; }                                     \
  inline H2 __floats2##word##2_rn(float x, float y) { return {x, y}; }                           \
  inline H2 __float22##word##2_rn(float2 pair) { return {pair.x, pair.y}; }                      \
  inline float2 __##word##22float2(H2 pair) { return {pair.x, pair.y}; }                         \
  inline H __low2##word(H2 pair) { return pair.x; }                                              \
  inline H __high2##word(H2 pair) { return pair.y; }                                             \
  inline float __low2float(H2 pair) { return pair.x; }                                           \
  inline float __high2float(H2 pair) { return pair.y; }                                          \
  inline unsigned short __##word##_as_ushort(H x) { return x.stored.bits; }                      \
  inline short __##word##_as_short(H x) { return x.stored.bits; }                                \
  inline H __ushort_as_##word(unsigned short bits) { return std::bit_cast<H>(bits); }            \
  inline H __short_as_##word(short bits) { return std::bit_cast<H>(bits); }                      \
  inline H __hfma(H a, H b, H c) { return fmaf(a, b, c); }                                       \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline H2 __h2div(H2 a, H2 b) { return a / b; }                                                \
  inline H __hdiv(H a, H b) { return a / b; }                                                    \
  inline bool __heq(H a, H b) { return a == b; }                                                 \
  inline bool __hne(H a, H b) { return a < b || a > b; }                                         \
  inline bool __hlt(H a, H b) { return a < b; }                                                  \
  inline bool __hle(H a, H b) { return a <= b; }                                                 \
  inline bool __hgt(H a, H b) { return a > b; }                                                  \
  inline bool __hge(H a, H b) { return a >= b; }                                                 \
  inline bool __hisnan(H a) { return a != a; }                                                   \
  TS_SIM_HALF_BINARY(H, H2, __hadd, a + b)                                                       \
  TS_SIM_HALF_BINARY(H, H2, __hsub, a - b)                                                       \
  TS_SIM_HALF_BINARY(H, H2, __hmul, (a * b))                                                     \
  TS_SIM_HALF_BINARY(H, H2, __hmax, fmaxf(a, b))                                                 \
  TS_SIM_HALF_BINARY(H, H2, __hmin, fminf(a, b))                                                 \
  TS_SIM_HALF_UNARY(H, H2, __hneg, __hneg2, -a)                                                  \
  TS_SIM_HALF_UNARY(H, H2, __habs, __habs2, fabsf(a))                                            \
  TS_SIM_HALF_UNARY(H, H2, hexp, h2exp, expf(a))                                                 \
  TS_SIM_HALF_UNARY(H, H2, hexp2, h2exp2, exp2f(a))                                              \
  TS_SIM_HALF_UNARY(H, H2, hlog, h2log, logf(a))                                                 \
  TS_SIM_HALF_UNARY(H, H2, hlog2, h2log2, log2f(a))                                              \
  TS_SIM_HALF_UNARY(H, H2, hsqrt, h2sqrt, sqrtf(a))                                              \
  TS_SIM_HALF_UNARY(H, H2, hrsqrt, h2rsqrt, rsqrtf(a))                                           \
  TS_SIM_HALF_UNARY(H, H2, hrcp, h2rcp, 1 / a)
