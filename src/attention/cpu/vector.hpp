// The widest vector of floats that the including file is compiled for.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace tilesieve::attn::cpu {

// Internal linkage keeps the linker from trading one instruction set's code for another's.
namespace {

#if defined(__AVX512F__)
constexpr const char* kInstructionSet = "avx512";
constexpr int kWidth = 16;
constexpr int kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr const char* kInstructionSet = "avx2";
constexpr int kWidth = 8;
constexpr int kVectorRegisters = 16;
#else
constexpr const char* kInstructionSet = "portable";
constexpr int kWidth = 4;
constexpr int kVectorRegisters = 16;
#endif

using Floats [[gnu::vector_size(kWidth * 4)]] = float;
using Words [[gnu::vector_size(kWidth * 4)]] = std::uint32_t;

inline Floats splat(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
  Floats value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

inline void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof(value)); }

inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Both return `value` if it is NaN.
inline Floats at_least(Floats value, Floats bound) { return bound > value ? bound : value; }
inline Floats at_most(Floats value, Floats bound) { return bound < value ? bound : value; }

// `value`, with `filler` in lane i if bit i of `bits` is set.
inline Floats replace(Floats value, std::uint64_t bits, float filler) {
#if defined(__AVX512F__)
  return _mm512_mask_mov_ps(value, static_cast<__mmask16>(bits), splat(filler));
#else
  Words lane_bits{};
  for (int lane = 0; lane < kWidth; ++lane) lane_bits[lane] = 1U << lane;
  return (lane_bits & static_cast<std::uint32_t>(bits)) == 0 ? value : splat(filler);
#endif
}

// exp(x) = power * (1 + rest), where `power` is a power of two. For |x| <= 87.
struct Exponential {
  Floats power;
  Floats rest;
};

inline Exponential split_exp(Floats x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0.693359375F;  // few enough bits for its multiples to be exact
  constexpr float kLn2Low = -2.12194440e-4F;
  // Adding this rounds to an integer, and leaves it in the low bits with fp32's exponent bias.
  constexpr float kRounder = 0x1.8p23F + 127;

  const Floats biased = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Floats n = biased - kRounder;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));

  constexpr float kTaylor[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F};
  Floats series = splat(1.F / 5040);
  for (const float term : kTaylor) series = multiply_add(series, r, splat(term));
  return {__builtin_bit_cast(Floats, __builtin_bit_cast(Words, biased) << 23), series * r};
}

// For x <= 0. Results that would be subnormal, and slow, are 0.
inline Floats exp(Floats x) {
  const Floats lowest = splat(-87);
  const auto [power, rest] = split_exp(at_least(x, lowest));
  return x < lowest ? Floats{} : multiply_add(power, rest, power);
}

inline Floats tanh(Floats x) {
  const auto [power, rest] = split_exp(2 * at_most(at_least(x, splat(-10)), splat(10)));
  const Floats exp_less_one = multiply_add(power, rest, power - 1);
  return exp_less_one / (exp_less_one + 2);
}

}  // namespace
}  // namespace tilesieve::attn::cpu
