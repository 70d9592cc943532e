// One warp's part of a tile. Channels take mma's 16-row side.
#pragma once

#include <cstdint>

#include "gemm/common/staged_tile.cuh"
#include "gemm/sm80/load.cuh"

namespace tilesieve::gemm::sm80 {

template <class Config>
class WarpSums {
 public:
  TS_DEVICE explicit WarpSums(int warp) : half_(warp % 2), token_(warp / 2 * kColumns) {}

  // The tokens stay in registers for the whole step, and the channels pass by, 16 at a time. So a
  // step's own sum needs registers for only those 16.
  template <class TokenFormat, class ChannelFormat>
  TS_DEVICE void add_step(const Operands<Config>& stage, const StepScales<Config>& step_scales) {
    const int lane = hw::lane_index();
    hw::Array<std::uint32_t, 4> tokens[kSlices][kColumns / 16];
    TS_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const hw::SharedAddress first = stage.tokens.at(token_ + lane / 16 * 8 + lane % 8,
                                                      slice * kSliceDepth + lane / 8 % 2 * 16);
      TS_UNROLL
      for (int i = 0; i < kColumns / 16; ++i) {
        tokens[slice][i] = hw::load_matrices(first + i * 16 * kStepDepth);
      }
    }
    const Scales scales = load_scales(step_scales);
    TS_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Sums partial{};
      TS_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const hw::SharedAddress first = stage.channels.at(half_ * Config::kHalf + lane % 16,
                                                          slice * kSliceDepth + lane / 16 * 16);
        const auto channels = hw::load_matrices(first + group * 16 * kStepDepth);
        TS_UNROLL
        for (int i = 0; i < kColumns / 16; ++i) {
          hw::mma_fp8<ChannelFormat, TokenFormat>(kFast ? sums_[group] : partial, 16 * i, channels,
                                                  tokens[slice][i]);
        }
      }
      if constexpr (!kFast) add(sums_[group], partial, scales);
    }
  }

  TS_DEVICE void stage(const StagedTile<Config::kTokens, Config::kChannels>& tile) const {
    TS_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      tile.stage(sums_[group], token_, half_ * Config::kHalf + 16 * group);
    }
  }

 private:
  static constexpr bool kFast = Config::kVariant.summation == Summation::kFast;
  static constexpr int kSliceDepth = 32;
  static constexpr int kSlices = kStepDepth / kSliceDepth;
  static constexpr int kColumns = Config::kWarpTokens;
  static constexpr int kGroups = Config::kHalf / 16;
  using Sums = hw::Accumulator<kColumns>;
  using Scales = hw::Array<float, kColumns / 4>;  // of a thread's columns

  [[nodiscard]] TS_DEVICE Scales load_scales(const StepScales<Config>& step_scales) const {
    Scales scales{};
    if constexpr (Config::kScaled) {
      const float block = step_scales.template load<1>(Config::kTokens + half_)[0];
      TS_UNROLL
      for (int i = 0; i < kColumns / 4; i += 2) {
        const auto pair = step_scales.template load<2>(token_ + 4 * i + hw::lane_index() % 4 * 2);
        scales[i] = pair[0] * block;
        scales[i + 1] = pair[1] * block;
      }
    }
    return scales;
  }

  static TS_DEVICE void add(Sums& sums, const Sums& partial, const Scales& scales) {
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; ++i) {
      sums[i] = Config::kScaled ? hw::fma(partial[i], scales[i / 4 * 2 + i % 2], sums[i])
                                : sums[i] + partial[i];
    }
  }

  int half_;
  int token_;
  Sums sums_[kGroups]{};
};

}  // namespace tilesieve::gemm::sm80
