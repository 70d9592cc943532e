// The kernels that are compiled. K is never split: thin tiles put all SMs to work instead.
#pragma once

#include <array>

#include "gemm/schedule/variant.hpp"

namespace tilesieve::gemm::sm80 {

// Raise it when a change makes old tuning results a poor guide.
inline constexpr int kKernelVersion = 1;

// Two for each 16 rows of the shorter side, up to eight.
constexpr int warps_of(const Variant& variant) {
  return min_of(min_of(variant.tokens, variant.channels) / 8, 8);
}

inline constexpr auto kVariants = [] {
  using enum Layout;
  using enum Summation;
  // layout, summation, tokens, channels, stages, blocks on an SM, e5m2
  return std::to_array<Variant>({
      {kMma, kFast, 128, 128, 3},
      {kMma, kFast, 64, 64, 6},
      {kMma, kFast, 64, 32, 8},
      {kMma, kFast, 16, 32, 8, 2},
      {kMma, kFast, 64, 64, 6, 1, true},

      {kMma, kPrecise, 128, 128, 3},
      {kMma, kPrecise, 64, 64, 6},
      {kMma, kPrecise, 64, 32, 8},
      {kMma, kPrecise, 16, 32, 8, 2},
      {kMma, kPrecise, 64, 64, 6, 1, true},

      {kMma, kScaled, 128, 128, 3},
      {kMma, kScaled, 64, 64, 6},
      {kMma, kScaled, 64, 32, 8},
      {kMma, kScaled, 16, 32, 8, 2},
      {kMma, kScaled, 64, 64, 6, 1, true},
  });
}();

}  // namespace tilesieve::gemm::sm80
