// The main loops: a math warpgroup sums its 64 rows of a tile over the steps of its work.
#pragma once

#include <type_traits>

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/operand_reader.cuh"
#include "gemm/sm90/step_operands.cuh"
#include "hw/steering.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class Multiplier {
 public:
  using Sums = hw::Accumulator<Config::kColumns>;

  TS_DEVICE Multiplier(const Operands<Config>* stages, Supplies<Config>& supplies, int warp,
                       unsigned writers)
      : rows_(rows_of(stages[0]).rows_from(warp / hw::kWarpsPerWarpgroup * 64)),
        columns_(columns_of(stages[0]).rows_from(0)),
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
        if constexpr (Config::kWide) hw::stagger_banks(sums);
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
  static constexpr int kPasses = Config::kColumns > kWidestSinglePass ? 2 : 1;
  static constexpr int kPassColumns = Config::kColumns / kPasses;
  using Partial = hw::Accumulator<kPassColumns>;
  using Step = StepOperands<Config>;

  static TS_DEVICE const auto& rows_of(const Operands<Config>& stage) {
    if constexpr (Config::kWide)
      return stage.tokens;
    else
      return stage.channels;
  }

  static TS_DEVICE const auto& columns_of(const Operands<Config>& stage) {
    if constexpr (Config::kWide)
      return stage.channels;
    else
      return stage.tokens;
  }

  // Each step is issued before the previous one ends.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_tensor_cores(Sums& sums, int steps) {
    Step operands(rows_, columns_);
    operand_ring_.take_first(operands);
    hw::pin(sums);
    start_step<RowFormat, ColumnFormat>(sums, operands, 0, false);
    TS_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int previous = operands.stage();
      operand_ring_.take_next(operands);
      start_step<RowFormat, ColumnFormat>(sums, operands, 0, true);
      hw::wgmma_wait<1>();
      operand_ring_.release(previous);
    }
    hw::wgmma_wait<0>();
    hw::pin(sums);
    operand_ring_.release(operands.stage());
  }

  // While one warpgroup adds a step into its sums, the other has the tensor cores. That leaves time
  // for nothing but the additions, so all else is done while a warpgroup's own products run.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_turns(Sums& sums, int steps) {
    // The first of two passes is too short to hide the scales' latency, so they start before it.
    constexpr bool kScalesFirst = kPasses == 2;
    Partial partial;
    Step operands(rows_, columns_);
    operand_ring_.take_first(operands);
    scales_.start();
    TS_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int stage = operands.stage();
      ThreadScales<Config> loaded{};
      if constexpr (kScalesFirst) loaded = scales_.load();
      hw::pin(partial);
      start_step<RowFormat, ColumnFormat>(partial, operands, 0, false);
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
        start_step<RowFormat, ColumnFormat>(partial, operands, 1, false);
      }
      operand_ring_.take_next(operands, step + 1 < steps);
      finish_step<0>(sums, partial, stage, kPasses - 1, scales);
    }
  }

  // Two partial sums take turns: one is added while the tensor cores have the other.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_pairs(Sums& sums, int steps) {
    static_assert(kPasses == 1);
    struct Turn {
      TS_DEVICE Turn(typename Step::RowSlices rows, typename Step::ColumnSlices columns)
          : operands(rows, columns) {}
      Step operands;
      Partial partial;
    };
    const auto start = [&](Turn& turn) {
      hw::pin(turn.partial);
      start_step<RowFormat, ColumnFormat>(turn.partial, turn.operands, 0, false);
    };
    Turn even(rows_, columns_);
    Turn odd(rows_, columns_);
    operand_ring_.take_first(even.operands);
    start(even);
    scales_.start();
    ThreadScales<Config> loaded = scales_.load();
    operand_ring_.take_next(odd.operands, steps > 1);
    const auto add_and_start = [&](int step, Turn& current, Turn& following) {
      start(following);
      const auto scales = multiplied_out(loaded);
      scales_.enter(step + 1);
      // The additions hide the loads' latency, but a narrow tile has too many scales to hold twice.
      if constexpr (Config::kWide) loaded = scales_.load();
      finish_step<1>(sums, current.partial, current.operands.stage(), 0, scales);
      if constexpr (!Config::kWide) loaded = scales_.load();
      operand_ring_.take_next(current.operands, step + 2 < steps);
    };
    const auto add_last = [&](Turn& turn) {
      finish_step<0>(sums, turn.partial, turn.operands.stage(), 0, loaded);
    };
    int step = 0;
    TS_NO_UNROLL
    for (; step + 2 < steps; step += 2) {
      add_and_start(step, even, odd);
      add_and_start(step + 1, odd, even);
    }
    if (step + 1 < steps) {
      add_and_start(step, even, odd);
      add_last(odd);
    } else {
      add_last(even);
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
  static TS_DEVICE void start_step(Accumulator& d, const Step& operands, int pass,
                                   bool accumulate) {
    hw::stamp(hw::Stage::kProduct);
    hw::wgmma_fence();
    TS_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      hw::wgmma_fp8<RowFormat, ColumnFormat>(d, operands.rows(slice),
                                             operands.columns(slice, pass * kPassColumns),
                                             accumulate || slice > 0);
    }
    hw::wgmma_commit();
  }

  typename Step::RowSlices rows_;  // in the first stage
  typename Step::ColumnSlices columns_;
  OperandReader<Config::kStages> operand_ring_;
  StepScaleReader<Config> scales_;
};

}  // namespace tilesieve::gemm::sm90
