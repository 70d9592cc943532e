// What the wide and the narrow kernel have in common: their arguments, the shape of a block, and
// the shared memory through which its loading warps feed its math warps.
#pragma once

#include "gemm/common/operands.cuh"
#include "gemm/common/params.cuh"
#include "gemm/common/tile_factors.cuh"
#include "gemm/sm90/boxes.cuh"
#include "gemm/sm90/step_scales.cuh"
#include "gemm/sm90/variants.hpp"
#include "hw/cluster_ring.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "hw/ring.cuh"

namespace tilesieve::gemm::sm90 {

struct Params : ProductParams {
  using ProductParams::ProductParams;

  Boxes token_boxes;  // none if the block quantizes them
  Boxes channel_boxes;
  int prefetch_steps = 0;   // of each block's first tile
  int warm_up_steps = 0;    // at most, in their place
  int steps_in_flight = 0;  // of those
  int ahead_steps = 0;      // after a warm-up, L2 is asked for so many beyond the ring's first lap
  int lead_steps = 0;       // and the next kernel may start with so many left to load
  bool streams_weights = false;  // only one row of tiles reads each, so L2 need not keep them
  bool stores_panels = false;    // the output has 16 bits and TMA can write it
  BoxMaps tokens;
  BoxMaps channels[2];         // b and up
  hw::TensorMap out_panels{};  // only if `stores_panels`
};

// A block's place in its cluster of tiles. Ranks run along M first.
struct Place {
  int m = 0;
  int n = 0;
  unsigned same_tokens = 1;  // sets of ranks, this block's included
  unsigned same_channels = 1;

  static TS_DEVICE Place in_cluster(const Schedule& schedule) {
    const int rank = hw::cluster_rank();
    if (schedule.splits > 1) return {0, 0, 1U << rank, 1U << rank};
    const int m = rank & (schedule.cluster_m - 1);  // a power of two
    Place place{m, rank >> hw::lowest_bit(schedule.cluster_m), 0,
                ((1U << schedule.cluster_m) - 1) << (rank - m)};
    TS_NO_UNROLL
    for (int n = 0; n < schedule.cluster_n; ++n) {
      place.same_tokens |= 1U << (n * schedule.cluster_m + m);
    }
    return place;
  }
};

template <Variant kVariantValue>
struct Config {
  static constexpr Variant kVariant = kVariantValue;
  static constexpr bool kWide = kVariant.layout == Layout::kWide;
  static constexpr bool kScaled = kVariant.summation == Summation::kScaled;
  static constexpr bool kPairsSteps = pairs_steps(kVariant);
  static constexpr bool kCanGate = kVariant.can_gate();
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kChannels = kVariant.channels;
  static constexpr int kStages = kVariant.stages;

  // The tile as wgmma sees it: each math warpgroup has 64 of its rows and all its columns.
  static constexpr int kRows = kWide ? kTokens : kChannels;
  static constexpr int kColumns = kWide ? kChannels : kTokens;
  static_assert(kRows % 64 == 0);

  // The math warps come first, then a warpgroup that loads operands and their factors.
  static constexpr int kMathWarps = kRows / 16;
  static constexpr int kMathThreads = kMathWarps * hw::kWarpSize;
  static constexpr int kOperandWarps = operand_warps_of(kVariant);
  static constexpr int kFactorWarps = hw::kWarpsPerWarpgroup - kOperandWarps;
  static constexpr int kFactorThreads = kFactorWarps * hw::kWarpSize;
  static constexpr int kThreads = kMathThreads + hw::kWarpgroupSize;

  static TS_DEVICE int turn_of(int operand_warp) {
    return kOperandWarps > 1 ? operand_warp - kMathWarps : 0;
  }

  static constexpr int kStripChannels = strip_channels_of(kVariant);
  static constexpr int kStrips = kChannels / kStripChannels;
  static_assert(kTokens >= kThinnestTile);
};

// A tile's factors, on their way from the factor warps to the epilogue.
template <class Config>
struct HandedFactors : TileFactors<Config::kTokens, Config::kChannels> {
  hw::Ring<1> ring;
  alignas(16) hw::Shared<Work> work;
};

// Everything in shared memory but the operands and the output.
template <class Config>
struct Supplies {
  hw::Ring<Config::kStages> operand_ring;
  HandedFactors<Config> factors;
  StepScales<Config> step_scales;

  // A stage of operands is filled by TMA, and by a factor warp if that quantizes. It is free once
  // the math warps of all `sharing_blocks` that it is sent to have read theirs.
  TS_DEVICE void init(int sharing_blocks) {
    operand_ring.init(Config::kVariant.quantizes ? 2 : 1, Config::kMathWarps * sharing_blocks);
    factors.ring.init(Config::kFactorWarps, Config::kMathWarps);
    if constexpr (Config::kScaled) step_scales.ring.init(Config::kFactorWarps, Config::kMathWarps);
    hw::fence_barrier_init();
  }
};

}  // namespace tilesieve::gemm::sm90
