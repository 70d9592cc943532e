// The kernels that are compiled. Each is here because it wins on some shape.
#pragma once

#include <array>

#include "gemm/sm90/variant.hpp"

namespace tilesieve::gemm::sm90 {

// Raise it when a change makes old tuning results a poor guide.
inline constexpr int kKernelVersion = 1;

inline constexpr auto kVariants = [] {
  using enum Layout;
  using enum Summation;
  // layout, summation, tokens, channels, stages, blocks on an SM, e5m2
  return std::to_array<Variant>({
      {kWide, kFast, 128, 256, 4},
      {kNarrow, kFast, 64, 64, 6, 2},
      {kWide, kPrecise, 128, 256, 4},
      {kWide, kPrecise, 128, 176, 5},
      {kNarrow, kPrecise, 16, 64, 10, 2},
      {kWide, kScaled, 128, 192, 5},
      {kNarrow, kScaled, 16, 64, 10, 2},
      {kNarrow, kFast, 64, 64, 6, 2, true},
      {kNarrow, kPrecise, 64, 64, 6, 2, true},
      {kNarrow, kScaled, 64, 64, 6, 2, true},
  });
}();

}  // namespace tilesieve::gemm::sm90
