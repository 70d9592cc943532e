// The main loops: a math warpgroup sums its 64 rows of a tile over the steps of its work.
#pragma once

#include <type_traits>

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/operand_reader.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class Multiplier {
 public:
  using Sums = hw::Accumulator<Config::kColumns>;

  TS_DEVICE Multiplier(const Operands<Config>* stages, Supplies<Config>& supplies, int warp,
                       unsigned writers)
      : tokens_(stages[0].tokens.rows_from(Config::kWide ? first_row_of(warp) : 0)),
        channels_(stages[0].channels.rows_from(Config::kWide ? 0 : first_row_of(warp))),
        operand_ring_(supplies.operand_ring, writers),
        scales_(supplies.step_scales, warp) {}

  // `steps` is at least 1.
  TS_DEVICE void multiply(Sums& sums, const Problem& problem, int steps) {
    with_formats<Config::kVariant>(problem, [&]<class A, class B>(A, B) {
      using RowFormat = std::conditional_t<Config::kWide, A, B>;
      using ColumnFormat = std::conditional_t<Config::kWide, B, A>;
      if constexpr (Config::kVariant.summation == Summation::kFast) {
        this->template sum_in_tensor_cores<RowFormat, ColumnFormat>(sums, steps);
      } else {
        TS_UNROLL
        for (int i = 0; i < Sums::kSize; ++i) sums[i] = 0;
        if constexpr (Config::kPairsSteps) {
          this->template sum_in_pairs<RowFormat, ColumnFormat>(sums, steps);
        } else {
          this->template sum_in_turns<RowFormat, ColumnFormat>(sums, steps);
        }
        scales_.finish();
      }
    });
    operand_ring_.finish();
  }

 private:
  static constexpr int kSlices = kStepDepth / hw::kWgmmaDepthBytes;
  static constexpr int kPasses = Config::kColumns > kWidestSinglePass ? 2 : 1;
  static constexpr int kPassColumns = Config::kColumns / kPasses;
  using Partial = hw::Accumulator<kPassColumns>;
  using TokenSlices = decltype(Operands<Config>::tokens.rows_from(0));
  using ChannelSlices = decltype(Operands<Config>::channels.rows_from(0));

  static TS_DEVICE int first_row_of(int warp) { return warp / hw::kWarpsPerWarpgroup * 64; }

  // Each step is issued before the previous one ends.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_tensor_cores(Sums& sums, int steps) {
    int previous = operand_ring_.take_first();
    hw::pin(sums);
    start_step<RowFormat, ColumnFormat>(sums, previous, 0, false);
    TS_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int stage = operand_ring_.take_next();
      start_step<RowFormat, ColumnFormat>(sums, stage, 0, true);
      hw::wgmma_wait<1>();
      operand_ring_.release(previous);
      previous = stage;
    }
    hw::wgmma_wait<0>();
    hw::pin(sums);
    operand_ring_.release(previous);
  }

  // While one warpgroup adds a step into its sums, the other has the tensor cores. That leaves time
  // for nothing but the additions, so all else is done while a warpgroup's own products run.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_turns(Sums& sums, int steps) {
    // The first of two passes is too short to hide the scales' latency, so they start before it.
    constexpr bool kScalesFirst = kPasses == 2;
    Partial partial;
    int stage = operand_ring_.take_first();
    if constexpr (kScalesFirst) scales_.enter(0);
    TS_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      ThreadScales<Config> loaded{};
      if constexpr (kScalesFirst) loaded = scales_.load();
      hw::pin(partial);
      start_step<RowFormat, ColumnFormat>(partial, stage, 0, false);
      if constexpr (kScalesFirst) {
        if (step + 1 < steps) scales_.enter(step + 1);
      } else {
        scales_.enter(step);
        loaded = scales_.load();
      }
      const auto scales = multiplied_out(loaded);
      if constexpr (kPasses == 2) {
        finish_step<0>(sums, partial, stage, 0, scales);
        hw::pin(partial);
        start_step<RowFormat, ColumnFormat>(partial, stage, 1, false);
      }
      const int next = operand_ring_.take_next(step + 1 < steps);
      finish_step<0>(sums, partial, stage, kPasses - 1, scales);
      stage = next;
    }
  }

  // Two partial sums take turns: one is added while the tensor cores have the other.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_pairs(Sums& sums, int steps) {
    static_assert(kPasses == 1);
    const auto start = [&](Partial& partial, int stage) {
      hw::pin(partial);
      start_step<RowFormat, ColumnFormat>(partial, stage, 0, false);
    };
    Partial even;
    Partial odd;
    int stage = operand_ring_.take_first();
    start(even, stage);
    scales_.enter(0);
    ThreadScales<Config> scales = scales_.load();
    int next = operand_ring_.take_next(steps > 1);
    const auto add_and_start = [&](int step, Partial& current, Partial& following) {
      start(following, next);
      scales_.enter(step + 1);
      finish_step<1>(sums, current, stage, 0, scales);
      scales = scales_.load();
      stage = next;
      next = operand_ring_.take_next(step + 2 < steps);
    };
    int step = 0;
    TS_NO_UNROLL
    for (; step + 2 < steps; step += 2) {
      add_and_start(step, even, odd);
      add_and_start(step + 1, odd, even);
    }
    if (step + 1 < steps) {
      add_and_start(step, even, odd);
      finish_step<0>(sums, odd, stage, 0, scales);
    } else {
      finish_step<0>(sums, even, stage, 0, scales);
    }
  }

  template <int kPending, class Scales>
  TS_DEVICE void finish_step(Sums& sums, Partial& partial, int stage, int pass,
                             const Scales& scales) {
    hw::wgmma_wait<kPending>();
    hw::pin(partial);
    if (pass == kPasses - 1) operand_ring_.release(stage);
    hw::stamp(hw::Stage::kAdd);
    TS_UNROLL
    for (int i = 0; i < Partial::kSize; ++i) {
      const int at = pass * Partial::kSize + i;
      if constexpr (Config::kScaled) {
        sums[at] = hw::fma(partial[i], scales[at], sums[at]);
      } else {
        sums[at] += partial[i];
      }
    }
    hw::pin(sums);
  }

  template <class RowFormat, class ColumnFormat, class Accumulator>
  TS_DEVICE void start_step(Accumulator& d, int stage, int pass, bool accumulate) const {
    // Descriptors count in units of 16 bytes.
    const int to_stage = stage * static_cast<int>(sizeof(Operands<Config>) / 16);
    const int to_pass = pass * kPassColumns * kStepDepth / 16;
    const TokenSlices tokens{tokens_.start + to_stage + (Config::kWide ? 0 : to_pass)};
    const ChannelSlices channels{channels_.start + to_stage + (Config::kWide ? to_pass : 0)};
    const auto rows = [&](int slice) { return Config::kWide ? tokens[slice] : channels[slice]; };
    const auto columns = [&](int slice) { return Config::kWide ? channels[slice] : tokens[slice]; };
    hw::stamp(hw::Stage::kProduct);
    hw::wgmma_fence();
    TS_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      hw::wgmma_fp8<RowFormat, ColumnFormat>(d, rows(slice), columns(slice),
                                             accumulate || slice > 0);
    }
    hw::wgmma_commit();
  }

  TokenSlices tokens_;  // in the first stage
  ChannelSlices channels_;
  OperandReader<Config::kStages> operand_ring_;
  StepScaleReader<Config> scales_;
};

}  // namespace tilesieve::gemm::sm90
