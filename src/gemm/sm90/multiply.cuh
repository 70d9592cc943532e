// The main loops: a math warpgroup sums its 64 rows of a tile over the steps of its work.
#pragma once

#include <type_traits>

#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class Multiplier {
 public:
  using Sums = hw::Accumulator<Config::kColumns>;

  TS_DEVICE Multiplier(const Operands<Config>* stages, Supplies<Config>& supplies, int warp,
                       unsigned writers)
      : stages_(stages),
        step_scales_(supplies.step_scales),
        operand_ring_(supplies.operand_ring, writers),
        scale_ring_(supplies.step_scales.ring),
        warp_(warp) {}

  // `steps` is at least 1.
  TS_DEVICE void multiply(Sums& sums, const Problem& problem, int steps) {
    with_formats<Config::kVariant>(problem, [&]<class A, class B>(A, B) {
      using RowFormat = std::conditional_t<Config::kWide, A, B>;
      using ColumnFormat = std::conditional_t<Config::kWide, B, A>;
      if constexpr (Config::kVariant.summation == Summation::kFast) {
        this->template sum_in_tensor_cores<RowFormat, ColumnFormat>(sums, steps);
      } else {
        this->template sum_in_fp32<RowFormat, ColumnFormat>(sums, steps);
      }
    });
  }

 private:
  static constexpr int kSlices = kStepDepth / hw::kWgmmaDepthBytes;
  static constexpr int kPasses = Config::kColumns > kWidestSinglePass ? 2 : 1;
  static constexpr int kPassColumns = Config::kColumns / kPasses;
  using Partial = hw::Accumulator<kPassColumns>;

  // A thread's scales for one step: of its two rows if wide, of its columns if narrow.
  struct Scales {
    hw::Array<float, Config::kWide ? 2 : Config::kTokens / 4> tokens;
    hw::Array<float, Config::kWide ? Config::kStrips : 1> strips;
  };

  struct ScaleAddresses {
    hw::SharedAddress tokens;
    hw::SharedAddress strips;
  };

  TS_DEVICE int take_operands(hw::Site site = {}) {
    hw::stamp(hw::Stage::kWaitForOperands);
    return operand_ring_.take(site);
  }

  // Each step is issued before the previous one ends.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_tensor_cores(Sums& sums, int steps) {
    int previous = take_operands();
    hw::pin(sums);
    start_step<RowFormat, ColumnFormat>(sums, previous, 0, false);
    TS_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int stage = take_operands();
      start_step<RowFormat, ColumnFormat>(sums, stage, 0, true);
      hw::wgmma_wait<1>();
      operand_ring_.release(previous);
      previous = stage;
    }
    hw::wgmma_wait<0>();
    hw::pin(sums);
    operand_ring_.release(previous);
  }

  // While one warpgroup adds a step into its sums, the other has the tensor cores.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_fp32(Sums& sums, int steps) {
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; ++i) sums[i] = 0;
    if constexpr (Config::kScaled) {
      // All bookkeeping is outside the inner loop: there it would keep the tensor cores waiting.
      TS_NO_UNROLL
      for (int left = steps; left > 0; left -= Config::kBatchSteps) {
        hw::stamp(hw::Stage::kWaitForOperands);
        ScaleAddresses next = first_scales(scale_ring_.wait_filled());
        add_steps<RowFormat, ColumnFormat>(sums, min_of(left, Config::kBatchSteps),
                                           [&] { return take_scales(next); });
        scale_ring_.release_as_warp();
      }
    } else {
      add_steps<RowFormat, ColumnFormat>(sums, steps, [] { return Scales{}; });
    }
  }

  template <class RowFormat, class ColumnFormat, class LoadScales>
  TS_DEVICE void add_steps(Sums& sums, int steps, LoadScales load_scales) {
    Partial partial;
    if constexpr (Config::kVariant.pairs_steps) {
      Partial second;
      TS_NO_UNROLL
      for (; steps >= 2; steps -= 2) {
        add_pair<RowFormat, ColumnFormat>(sums, partial, second, load_scales);
      }
    }
    TS_NO_UNROLL
    for (; steps > 0; --steps) add_step<RowFormat, ColumnFormat>(sums, partial, load_scales);
  }

  // The first step is added while the tensor cores have the second.
  template <class RowFormat, class ColumnFormat, class LoadScales>
  TS_DEVICE void add_pair(Sums& sums, Partial& first, Partial& second, LoadScales load_scales) {
    static_assert(kPasses == 1);
    const int first_stage = take_operands();
    hw::pin(first);
    start_step<RowFormat, ColumnFormat>(first, first_stage, 0, false);
    const int second_stage = take_operands();
    hw::pin(second);
    start_step<RowFormat, ColumnFormat>(second, second_stage, 0, false);
    finish_step<1>(sums, first, first_stage, load_scales());
    finish_step<0>(sums, second, second_stage, load_scales());
  }

  template <int kPending>
  TS_DEVICE void finish_step(Sums& sums, Partial& partial, int stage, const Scales& scales) {
    hw::wgmma_wait<kPending>();
    hw::pin(partial);
    operand_ring_.release(stage);
    hw::stamp(hw::Stage::kAdd);
    add(sums, partial, 0, scales);
    hw::pin(sums);
  }

  template <class RowFormat, class ColumnFormat, class LoadScales>
  TS_DEVICE void add_step(Sums& sums, Partial& partial, LoadScales load_scales) {
    const int stage = take_operands();
    Scales scales;
    TS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      hw::pin(partial);
      start_step<RowFormat, ColumnFormat>(partial, stage, pass, false);
      if (pass == 0) scales = load_scales();  // while the tensor cores work
      hw::wgmma_wait<0>();
      hw::pin(partial);
      if (pass == kPasses - 1) operand_ring_.release(stage);
      hw::stamp(hw::Stage::kAdd);
      add(sums, partial, pass, scales);
      hw::pin(sums);
    }
  }

  template <class RowFormat, class ColumnFormat, class Accumulator>
  TS_DEVICE void start_step(Accumulator& d, int stage, int pass, bool accumulate) const {
    const Operands<Config>& operands = stages_[stage];
    const int first_row = warp_ / hw::kWarpsPerWarpgroup * 64;
    const int first_column = pass * kPassColumns;
    const auto tokens = operands.tokens.rows_from(Config::kWide ? first_row : first_column);
    const auto channels = operands.channels.rows_from(Config::kWide ? first_column : first_row);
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

  [[nodiscard]] TS_DEVICE ScaleAddresses first_scales(int stage) const {
    const int lane = hw::lane_index();
    const int token = Config::kWide ? warp_ * 16 + lane / 4 : lane % 4 * 2;
    const int strip = Config::kWide ? 0 : warp_ * 16 / Config::kStripChannels;
    return {step_scales_.tokens[stage][0].at(token),
            step_scales_.strips[stage].at(step_scales_.strip_index(strip, 0))};
  }

  // Moves `next` on to the following step.
  TS_DEVICE Scales take_scales(ScaleAddresses& next) const {
    using Pair = hw::Vector<float, 2>;
    constexpr int kFloat = sizeof(float);
    Scales scales;
    if constexpr (Config::kWide) {
      scales.tokens = {hw::load_shared<float>(next.tokens),
                       hw::load_shared<float>(next.tokens + 8 * kFloat)};
      TS_UNROLL
      for (int strip = 0; strip < Config::kStrips; strip += 2) {
        const auto pair =
            hw::load_shared<Pair>(next.strips + step_scales_.strip_index(strip, 0) * kFloat);
        scales.strips[strip] = pair[0];
        scales.strips[strip + 1] = pair[1];
      }
    } else {
      scales.strips[0] = hw::load_shared<float>(next.strips);
      TS_UNROLL
      for (int group = 0; group < Config::kTokens / 8; ++group) {
        const auto pair = hw::load_shared<Pair>(next.tokens + 8 * group * kFloat);
        scales.tokens[2 * group] = pair[0];
        scales.tokens[2 * group + 1] = pair[1];
      }
    }
    next = {next.tokens + sizeof(step_scales_.tokens[0][0]),
            next.strips + step_scales_.strip_index(0, 1) * kFloat};
    return scales;
  }

  static TS_DEVICE void add(Sums& sums, const Partial& partial, int pass, const Scales& scales) {
    TS_UNROLL
    for (int i = 0; i < Partial::kSize; ++i) {
      const int at = pass * Partial::kSize + i;
      if constexpr (Config::kScaled) {
        const int token = Config::kWide ? at / 2 % 2 : at / 4 * 2 + at % 2;
        const int strip = Config::kWide ? at / 4 * 8 / Config::kStripChannels : 0;
        sums[at] = hw::fma(partial[i], scales.tokens[token] * scales.strips[strip], sums[at]);
      } else {
        sums[at] += partial[i];
      }
    }
  }

  const Operands<Config>* stages_;
  const StepScales<Config>& step_scales_;
  hw::ClusterRingReader<Config::kStages> operand_ring_;
  hw::RingReader<StepScales<Config>::kDepth> scale_ring_;
  int warp_;
};

}  // namespace tilesieve::gemm::sm90
