// What the wide and the narrow kernel have in common: their arguments, the shape of a block, and
// the shared memory through which its loading warps feed its math warps.
#pragma once

#include <cstdint>
#include <numeric>

#include "gemm/problem.hpp"
#include "gemm/sm90/activation.cuh"
#include "gemm/sm90/variant.hpp"
#include "hw/cluster_ring.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"

namespace tilesieve::gemm::sm90 {

struct Params {
  hw::TensorMap tokens;
  hw::TensorMap channels[2];  // b and up
  hw::TensorMap out_panels;   // only if `stores_panels`
  Problem problem;
  Schedule schedule;
  SmoothGate smooth_gate;
  int steps;
  int prefetch_steps;  // of each block's first tile
  int tiles_m;         // counted in clusters
  int tiles_n;
  int token_box;       // the rows that one copy brings
  int channel_box;     // likewise
  bool stores_panels;  // the output has 16 bits and TMA can write it
  bool stores_quads;   // four neighbours in the output can be stored as one
};

// A block's share of one tile.
struct Work {
  int batch;
  int token;    // the first row of the output
  int channel;  // its first column
  int first_step;
  int steps;
};

// A block's place in its cluster of tiles. Ranks run along M first.
struct Place {
  int m = 0;
  int n = 0;
  unsigned same_tokens = 1;  // sets of ranks, this block's included
  unsigned same_channels = 1;

  static TS_DEVICE Place in_cluster(const Schedule& schedule) {
    const int rank = hw::cluster_rank();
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
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kChannels = kVariant.channels;
  static constexpr int kStages = kVariant.stages;

  // The tile as wgmma sees it: each math warpgroup has 64 of its rows and all its columns.
  static constexpr int kRows = kWide ? kTokens : kChannels;
  static constexpr int kColumns = kWide ? kChannels : kTokens;
  static_assert(kRows % 64 == 0);

  // The math warps come first, then one warp for the operands and three for their factors.
  static constexpr int kMathWarps = kRows / 16;
  static constexpr int kMathThreads = kMathWarps * hw::kWarpSize;
  static constexpr int kFactorWarps = hw::kWarpsPerWarpgroup - 1;
  static constexpr int kFactorThreads = kFactorWarps * hw::kWarpSize;
  static constexpr int kThreads = kMathThreads + hw::kWarpgroupSize;

  // Wherever a tile starts, gated or not, a strip of this many channels has one block scale.
  static constexpr int kStripChannels = std::gcd(kChannels / 2, kStepDepth);
  static constexpr int kStrips = kChannels / kStripChannels;
  // Step scales travel in batches that use a whole 32-byte sector of each row.
  static constexpr int kBatchSteps = 8;
};

template <class Config>
struct Operands {
  hw::Tile<std::uint8_t, Config::kTokens, kStepDepth> tokens;
  hw::Tile<std::uint8_t, Config::kChannels, kStepDepth> channels;
};

// Floats in shared memory.
template <int kCount>
class alignas(16) Floats {
 public:
  [[nodiscard]] TS_DEVICE hw::SharedAddress at(int index) const {
    return hw::address_of(storage_) + index * static_cast<int>(sizeof(float));
  }

  template <int kWidth>
  [[nodiscard]] TS_DEVICE hw::Vector<float, kWidth> load(int index, hw::Site site = {}) const {
    return hw::load_shared<hw::Vector<float, kWidth>>(at(index), site);
  }

 private:
  hw::Shared<hw::Array<float, kCount>> storage_;
};

// What the epilogue of one tile needs.
template <class Config>
struct TileFactors {
  hw::Ring<1> ring;
  hw::Shared<Work> work;
  Floats<Config::kTokens> token_scales;
  Floats<Config::kChannels> channel_scales;
  Floats<Config::kChannels> biases;
  Floats<1> inverse_out_scale;
};

// What each step of a scaled sum needs.
template <class Config, bool = Config::kScaled>
struct StepScales {
  static constexpr int kDepth = 2;
  hw::Ring<kDepth> ring;
  // The padding spreads the eight steps of one token over the banks.
  Floats<Config::kTokens + 4> tokens[kDepth][Config::kBatchSteps];
  Floats<Config::kStrips * Config::kBatchSteps> strips[kDepth];

  // In pairs, which are read together.
  static TS_DEVICE int strip_index(int strip, int slot) {
    return (strip / 2 * Config::kBatchSteps + slot) * 2 + strip % 2;
  }
};

template <class Config>
struct StepScales<Config, false> {
  static constexpr int kDepth = 1;
  hw::Ring<kDepth> ring;  // stays unused
};

// Everything in shared memory but the operands and the output.
template <class Config>
struct Supplies {
  hw::Ring<Config::kStages> operand_ring;
  TileFactors<Config> factors;
  StepScales<Config> step_scales;

  // A stage of operands is free once the math warps of all `sharing_blocks` that it is sent to have
  // read theirs.
  TS_DEVICE void init(int sharing_blocks) {
    operand_ring.init(1, Config::kMathWarps * sharing_blocks);
    factors.ring.init(Config::kFactorWarps, Config::kMathWarps);
    if constexpr (Config::kScaled) step_scales.ring.init(Config::kFactorWarps, Config::kMathWarps);
    hw::fence_barrier_init();
  }
};

}  // namespace tilesieve::gemm::sm90
