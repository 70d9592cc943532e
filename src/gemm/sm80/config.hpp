// The shape of a block.
#pragma once

#include "gemm/sm80/variants.hpp"
#include "hw/types.hpp"

namespace tilesieve::gemm::sm80 {

template <Variant kVariantValue>
struct Config {
  static constexpr Variant kVariant = kVariantValue;
  static constexpr bool kScaled = kVariant.summation == Summation::kScaled;
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kChannels = kVariant.channels;
  static constexpr int kStages = kVariant.stages;

  // A warp has half of the channels, which therefore have one block scale, and some of the tokens.
  static constexpr int kHalf = kChannels / 2;
  static constexpr int kWarps = warps_of(kVariant);
  static constexpr int kWarpTokens = kTokens / (kWarps / 2);
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static_assert(kHalf % 16 == 0 && kStepDepth % kChannels == 0 && kWarpTokens % 16 == 0);
};

}  // namespace tilesieve::gemm::sm80
