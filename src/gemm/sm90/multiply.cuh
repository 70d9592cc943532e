// The main loops: a math warpgroup sums its 64 rows of a tile over the steps of its work.
#pragma once

#include <cstdint>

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
        warp_(warp) {
    if ((Config::kVariant.x & 16) != 0 && warp >= 4) hw::named_barrier_arrive(2, 256);
  }

  // The formats are part of the instruction, so each pair has a loop of its own.
  TS_DEVICE void multiply(Sums& sums, const Problem& problem, int steps) {
    if constexpr (Config::kVariant.any_format) {
      const bool a_is_e5m2 = problem.a.matrix.dtype == DType::kFloat8E5M2;
      const bool b_is_e5m2 = problem.b.matrix.dtype == DType::kFloat8E5M2;
      const bool rows_are_e5m2 = Config::kWide ? a_is_e5m2 : b_is_e5m2;
      if (a_is_e5m2 && b_is_e5m2) return sum<Float8E5M2, Float8E5M2>(sums, steps);
      if (rows_are_e5m2) return sum<Float8E5M2, Float8E4M3>(sums, steps);
      return sum<Float8E4M3, Float8E5M2>(sums, steps);
    } else {
      sum<Float8E4M3, Float8E4M3>(sums, steps);
    }
  }

 private:
  static constexpr int kSlices = kStepDepth / hw::kWgmmaDepthBytes;
  // Registers cannot hold the widest tiles' sums twice, so these take a step in two passes.
  static constexpr int kPasses = Config::kColumns > 208 || (Config::kVariant.x & 4) ? 2 : 1;
  static constexpr int kPassColumns = Config::kColumns / kPasses;
  using Partial = hw::Accumulator<kPassColumns>;
  using Fragments = hw::Array<hw::Fragment<std::uint8_t>, kSlices>;

  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum(Sums& sums, int steps) {
    if constexpr (Config::kVariant.summation == Summation::kFast) {
      sum_in_tensor_cores<RowFormat, ColumnFormat>(sums, steps);
    } else {
      sum_in_fp32<RowFormat, ColumnFormat>(sums, steps);
    }
  }

  // Each step is issued before the previous one ends.
  template <class RowFormat, class ColumnFormat>
  TS_DEVICE void sum_in_tensor_cores(Sums& sums, int steps) {
    int previous = operand_ring_.take();
    hw::pin(sums);
    start_step<RowFormat, ColumnFormat>(sums, own_rows(previous), columns(previous, 0), false);
    TS_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int stage = operand_ring_.take();
      start_step<RowFormat, ColumnFormat>(sums, own_rows(stage), columns(stage, 0), true);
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
    Partial partial;
    constexpr int x = Config::kVariant.x;
    const auto rows_of = [&](int stage) {
      if constexpr ((x & 1) != 0)
        return load_own_rows(stage);
      else
        return own_rows(stage);
    };
    int stage = 0;
    decltype(rows_of(0)) rows{};
    if constexpr ((x & 10) != 0) {
      stage = operand_ring_.take();
      rows = rows_of(stage);
    }
    int step = 0;
    if constexpr ((x & 32) != 0) {
      Partial second;
      TS_NO_UNROLL
      for (; step + 1 < steps; step += 2) {
        const int one = operand_ring_.take();
        hw::pin(partial, second);
        start_step<RowFormat, ColumnFormat>(partial, own_rows(one), columns(one, 0), false);
        const int two = operand_ring_.take();
        start_step<RowFormat, ColumnFormat>(second, own_rows(two), columns(two, 0), false);
        Scales scales = take_scales(step, steps);
        hw::wgmma_wait<1>();
        hw::pin(partial);
        operand_ring_.release(one);
        add(sums, partial, 0, scales);
        hw::pin(sums);
        scales = take_scales(step + 1, steps);
        hw::wgmma_wait<0>();
        hw::pin(second);
        operand_ring_.release(two);
        add(sums, second, 0, scales);
      }
    }
    TS_NO_UNROLL
    for (; step < steps; ++step) {
      if constexpr ((x & 10) == 0) {
        stage = operand_ring_.take();
        rows = rows_of(stage);
      }
      Scales scales;
      TS_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool last = pass == kPasses - 1;
        hw::pin(partial);
        if constexpr ((x & 1) != 0) hw::pin(rows);
        if constexpr ((x & 16) != 0) hw::named_barrier_sync(2 + warp_ / 4, 256);
        start_step<RowFormat, ColumnFormat>(partial, rows, columns(stage, pass), false);
        if constexpr ((x & 16) != 0) hw::named_barrier_arrive(3 - warp_ / 4, 256);
        if (pass == 0) scales = take_scales(step, steps);
        const int current = stage;
        if ((x & 8) != 0 && last && step + 1 < steps) stage = operand_ring_.take();
        hw::wgmma_wait<0>();
        hw::pin(partial);
        if constexpr ((x & 1) != 0) hw::pin(rows);
        if (last) operand_ring_.release(current);
        if ((x & 2) != 0 && last && step + 1 < steps) stage = operand_ring_.take();
        if ((x & 10) != 0 && last) rows = rows_of(stage);
        add(sums, partial, pass, scales);
        hw::pin(sums);
      }
    }
  }

  template <class RowFormat, class ColumnFormat, class Accumulator, class Rows, class Columns>
  static TS_DEVICE void start_step(Accumulator& d, const Rows& rows, const Columns& columns,
                                   bool accumulate) {
    hw::wgmma_fence();
    TS_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      hw::wgmma_fp8<RowFormat, ColumnFormat>(d, rows[slice], columns[slice],
                                             accumulate || slice > 0);
    }
    hw::wgmma_commit();
  }

  // A thread's scales for one step: of its two rows if wide, of its columns if narrow.
  struct Scales {
    hw::Array<float, Config::kWide ? 2 : Config::kTokens / 4> tokens;
    hw::Array<float, Config::kWide ? Config::kStrips : 1> strips;
  };

  TS_DEVICE Scales take_scales(int step, int steps) {
    Scales scales{};
    if constexpr (Config::kScaled) {
      const int slot = step % Config::kBatchSteps;
      if (slot == 0) scale_ring_.wait_filled();
      const auto& tokens = step_scales_.tokens[scale_ring_.stage()][slot];
      const auto& strips = step_scales_.strips[scale_ring_.stage()];
      const int lane = hw::lane_index();
      if constexpr (Config::kWide) {
        const int row = warp_ * 16 + lane / 4;
        scales.tokens = {tokens.template load<1>(row)[0], tokens.template load<1>(row + 8)[0]};
        TS_UNROLL
        for (int strip = 0; strip < Config::kStrips; strip += 2) {
          const auto pair = strips.template load<2>(step_scales_.strip_index(strip, slot));
          scales.strips[strip] = pair[0];
          scales.strips[strip + 1] = pair[1];
        }
      } else {
        scales.strips[0] = strips.template load<1>(
            step_scales_.strip_index(warp_ * 16 / Config::kStripChannels, slot))[0];
        TS_UNROLL
        for (int group = 0; group < Config::kTokens / 8; ++group) {
          const auto pair = tokens.template load<2>(group * 8 + lane % 4 * 2);
          scales.tokens[2 * group] = pair[0];
          scales.tokens[2 * group + 1] = pair[1];
        }
      }
      if (slot == Config::kBatchSteps - 1 || step == steps - 1) scale_ring_.release_as_warp();
    }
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

  [[nodiscard]] TS_DEVICE const auto& row_tile(int stage) const {
    if constexpr (Config::kWide) {
      return stages_[stage].tokens;
    } else {
      return stages_[stage].channels;
    }
  }

  [[nodiscard]] TS_DEVICE auto own_rows(int stage) const {
    return row_tile(stage).rows_from(warp_ / hw::kWarpsPerWarpgroup * 64);
  }

  [[nodiscard]] TS_DEVICE Fragments load_own_rows(int stage) const {
    const int lane = hw::lane_index();
    const hw::SharedAddress first = row_tile(stage).at(warp_ * 16 + lane % 16, lane / 16 * 16);
    Fragments fragments;
    TS_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      // The swizzle is an exclusive or, so one register gives all four addresses.
      const auto words = hw::load_matrices({first.offset ^ (slice * hw::kWgmmaDepthBytes)});
      fragments[slice] = {{words[0], words[1], words[2], words[3]}};
    }
    return fragments;
  }

  [[nodiscard]] TS_DEVICE auto columns(int stage, int pass) const {
    if constexpr (Config::kWide) {
      return stages_[stage].channels.rows_from(pass * kPassColumns);
    } else {
      return stages_[stage].tokens.rows_from(pass * kPassColumns);
    }
  }

  const Operands<Config>* stages_;
  const StepScales<Config>& step_scales_;
  hw::ClusterRingReader<Config::kStages> operand_ring_;
  hw::RingReader<StepScales<Config>::kDepth> scale_ring_;
  int warp_;
};

}  // namespace tilesieve::gemm::sm90
