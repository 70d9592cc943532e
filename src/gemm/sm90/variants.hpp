// The kernels that are compiled. The many widths are there to fill all SMs in the last wave.
#pragma once

#include <array>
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
  return std::gcd(variant.channels / 2, kStepDepth);
}

inline constexpr auto kVariants = [] {
  using enum Layout;
  using enum Summation;
  // layout, summation, tokens, channels, stages, blocks on an SM, e5m2, pairs steps
  return std::to_array<Variant>({
      {kWide, kFast, 128, 256, 4},
      {kWide, kFast, 128, 224, 4},
      {kWide, kFast, 128, 192, 5},
      {kWide, kFast, 128, 176, 5},
      {kWide, kFast, 128, 144, 5},
      {kWide, kFast, 128, 128, 6},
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
      {kWide, kPrecise, 128, 128, 6, 1, false, true},
      {kWide, kPrecise, 128, 96, 7, 1, false, true},
      {kWide, kPrecise, 128, 64, 8, 1, false, true},
      {kNarrow, kPrecise, 128, 64, 8, 1, false, true},
      {kWide, kPrecise, 128, 128, 6, 1, true},
      {kNarrow, kPrecise, 32, 64, 8, 2, true},

      {kWide, kScaled, 128, 256, 4},
      {kWide, kScaled, 128, 192, 5},
      {kWide, kScaled, 128, 160, 5},
      {kWide, kScaled, 128, 128, 6},
      {kWide, kScaled, 128, 96, 7},
      {kWide, kScaled, 128, 64, 8},
      {kNarrow, kScaled, 16, 64, 10, 2},
      {kNarrow, kScaled, 16, 64, 6, 3},
      {kNarrow, kScaled, 32, 64, 8, 2},
      {kNarrow, kScaled, 64, 64, 6, 2},
      {kNarrow, kScaled, 64, 128, 8},
      {kNarrow, kScaled, 128, 64, 8},
      {kNarrow, kScaled, 128, 128, 6},
      {kWide, kScaled, 128, 128, 6, 1, false, true},
      {kWide, kScaled, 128, 64, 8, 1, false, true},
      {kNarrow, kScaled, 128, 64, 8, 1, false, true},
      {kNarrow, kScaled, 64, 128, 8, 1, false, true},
      {kWide, kScaled, 128, 128, 6, 1, true},
      {kNarrow, kScaled, 32, 64, 8, 2, true},
  });
}();

}  // namespace tilesieve::gemm::sm90
