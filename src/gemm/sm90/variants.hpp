// The kernels that are compiled. The many widths are there to fill all SMs in the last wave.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "gemm/schedule/variant.hpp"

namespace tilesieve::gemm::sm90 {

// Raise it when a change makes old tuning results a poor guide.
inline constexpr int kKernelVersion = 1;

// Registers cannot hold a wider tile's sums twice, so adding into fp32 then takes two passes a
// step.
inline constexpr int kWidestSinglePass = 208;

// A thread takes about 400 cycles to issue a step's copies, so for small tiles two take turns.
constexpr int operand_warps_of(const Variant& variant) {
  return variant.tokens + variant.channels < 256 ? 2 : 1;
}

// Wherever a tile starts, gated or not, a strip of this many channels has one block scale.
constexpr int strip_channels_of(const Variant& variant) {
  return std::gcd(variant.width(variant.can_gate()), kStepDepth);
}

// Whether a warpgroup has two steps in flight, in partial sums of their own: wherever its registers
// hold those. Variants for e5m2 have three main loops, and keep them short.
constexpr bool pairs_steps(const Variant& variant) {
  if (variant.summation == Summation::kFast || variant.for_e5m2) return false;
  if (variant.layout == Layout::kWide) return variant.channels <= 128;
  return variant.tokens * variant.channels * variant.blocks_per_sm <=
         (variant.blocks_per_sm > 1 ? 4096 : 8192);
}

// What a block quantizes itself. It reads the tokens twice, so they must stay in a small L1.
inline constexpr int kMostUnquantizedTokens = 4;

TS_HOST_DEVICE constexpr bool can_hold_tokens(int tokens, int columns) {
  constexpr int kMostElements = 8192;
  return tokens <= kMostUnquantizedTokens && std::int64_t{tokens} * columns <= kMostElements;
}

inline constexpr auto kVariants = [] {
  using enum Layout;
  using enum Summation;
  // layout, summation, tokens, channels, stages, blocks on an SM, e5m2, quantizes
  return std::to_array<Variant>({
      {kWide, kFast, 128, 256, 4},
      {kWide, kFast, 128, 224, 4},
      {kWide, kFast, 128, 192, 5},
      {kWide, kFast, 128, 176, 5},
      {kWide, kFast, 128, 144, 5},
      {kWide, kFast, 128, 128, 6},
      {kWide, kFast, 128, 112, 6},
      {kWide, kFast, 128, 96, 7},
      {kWide, kFast, 128, 64, 8},
      {kNarrow, kFast, 16, 64, 10, 2},
      {kNarrow, kFast, 16, 64, 6, 3},
      {kNarrow, kFast, 32, 64, 8, 2},
      {kNarrow, kFast, 32, 128, 5, 2},
      {kNarrow, kFast, 64, 64, 6, 2},
      {kNarrow, kFast, 64, 128, 8},
      {kNarrow, kFast, 128, 64, 8},
      {kNarrow, kFast, 128, 128, 6},
      {kWide, kFast, 128, 128, 6, 1, true},
      {kNarrow, kFast, 32, 64, 8, 2, true},
      {kNarrow, kFast, 16, 64, 10, 2, false, true},

      {kWide, kPrecise, 128, 256, 4},
      {kWide, kPrecise, 128, 224, 4},
      {kWide, kPrecise, 128, 192, 5},
      {kWide, kPrecise, 128, 176, 5},
      {kWide, kPrecise, 128, 144, 5},
      {kWide, kPrecise, 128, 128, 6},
      {kWide, kPrecise, 128, 112, 6},
      {kWide, kPrecise, 128, 96, 7},
      {kWide, kPrecise, 128, 64, 8},
      {kNarrow, kPrecise, 16, 64, 10, 2},
      {kNarrow, kPrecise, 16, 64, 6, 3},
      {kNarrow, kPrecise, 32, 64, 8, 2},
      {kNarrow, kPrecise, 32, 128, 5, 2},
      {kNarrow, kPrecise, 64, 64, 6, 2},
      {kNarrow, kPrecise, 64, 128, 8},
      {kNarrow, kPrecise, 128, 64, 8},
      {kNarrow, kPrecise, 128, 128, 6},
      {kWide, kPrecise, 128, 128, 6, 1, true},
      {kNarrow, kPrecise, 32, 64, 8, 2, true},
      {kNarrow, kPrecise, 16, 64, 10, 2, false, true},

      {kWide, kScaled, 128, 256, 4},
      {kWide, kScaled, 128, 224, 4},
      {kWide, kScaled, 128, 192, 5},
      {kWide, kScaled, 128, 176, 5},
      {kWide, kScaled, 128, 144, 5},
      {kWide, kScaled, 128, 128, 5},
      {kWide, kScaled, 128, 112, 6},
      {kWide, kScaled, 128, 96, 7},
      {kWide, kScaled, 128, 64, 8},
      {kNarrow, kScaled, 16, 64, 10, 2},
      {kNarrow, kScaled, 16, 64, 6, 3},
      {kNarrow, kScaled, 32, 64, 8, 2},
      {kNarrow, kScaled, 64, 64, 6, 2},
      {kNarrow, kScaled, 64, 128, 8},
      {kNarrow, kScaled, 128, 64, 8},
      {kWide, kScaled, 128, 128, 6, 1, true},
      {kNarrow, kScaled, 32, 64, 8, 2, true},
  });
}();

}  // namespace tilesieve::gemm::sm90
