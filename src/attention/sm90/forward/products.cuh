// The forward kernel's two products on 16-bit operands, as one math thread holds them. The 8-bit
// modes plug in others with the same members: see int8_scores.cuh and fp8_output.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/output_memory.cuh"
#include "attention/sm90/forward/params.cuh"
#include "hw/partial_wgmma.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

// scores = Q K^T
template <class Element, ForwardShape kShape>
class NativeScores {
 public:
  using KeyTile = hw::Tile<Element, kShape.keys, in_panels(kShape.head_dim)>;
  using Scores = hw::Accumulator<kShape.keys>;

  using Memory = hw::NoSharedMemory;

  static TS_DEVICE void fill(Memory&) {}

  TS_DEVICE explicit NativeScores(const Memory&) {}

  static RowMap map_keys(const ForwardProblem& problem, const eight_bit::Quantized&) {
    return map_k<KeyTile>(problem);
  }

  // Takes the warp's rows into registers.
  template <class QueryTile>
  TS_DEVICE void hold_queries(const ForwardParams&, const ForwardQueue&, const QueryTile& tile,
                              int first_row) {
    hold_slices(tile, first_row, 0);
  }

  // Or their first channels. Shared memory's bandwidth limits QK with few keys.
  template <class QueryTile>
  TS_DEVICE void hold_slices(const QueryTile& tile, int first_row, int group) {
    const int lane = late_lane();
    TS_UNROLL
    for (int k = 0; k < kHeld; ++k) {
      const int channel = kProductDepth * (slice_of(k) + first_slice(group));
      const auto words = hw::load_matrices(tile.at(first_row + lane % 16, channel + lane / 16 * 8));
      TS_UNROLL
      for (int word = 0; word < 4; ++word) queries_[k][word] = words[word];
    }
  }

  // On the queries in registers.
  TS_DEVICE void start(Scores& scores, const KeyTile& keys) {
    hw::pin(queries_);
    hw::start_product<kSteps>(scores, queries_, keys.rows_from(0), false);
  }

  // On one warpgroup's queries in shared memory; where two share them, on its half of the channels.
  template <class QueryTile>
  TS_DEVICE void start(Scores& scores, const QueryTile& queries, int group, const KeyTile& keys) {
    auto left = queries.rows_from(kShared ? 0 : group * kWarpgroupRows);
    auto right = keys.rows_from(0);
    left.start += first_slice(group) * (hw::kWgmmaDepthBytes / 16);
    right.start += first_slice(group) * (hw::kWgmmaDepthBytes / 16);
    if constexpr (kHeld > 0) hw::pin(queries_);
    hw::wgmma_fence();
    TS_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      if (k < kHeld) {
        hw::wgmma(scores, queries_[k], right[slice_of(k)], k > 0);
      } else {
        hw::wgmma(scores, left[slice_of(k)], right[slice_of(k)], k > 0);
      }
    }
    hw::wgmma_commit();
  }

  // Before each product.
  static TS_DEVICE void prepare(int /*first_key*/) {}

  // After the wait for it.
  static TS_DEVICE void take(Scores& scores) { hw::pin(scores); }

  // How the product's own numbers become weights, in a step without a soft cap.
  static TS_DEVICE Exponent exponent(const ForwardParams& params) {
    return {{params.scale.to_exponent, params.scale.to_exponent}};
  }

  // For any step: completes `scores`, and returns how they become weights.
  static TS_DEVICE Exponent finish(const ForwardParams& params, Scores& scores) {
    if (params.scale.capped) params.scale.cap(scores);
    return exponent(params);
  }

 private:
  static constexpr bool kShared = kShape.value_parts > 1;
  static constexpr int kSteps = kShape.head_dim / kProductDepth / kShape.value_parts;
  static constexpr int kHeld = kShape.queries_in_registers ? kSteps : kShape.held_slices;

  // Warpgroups that share their rows take the left and the right half of each panel.
  static TS_DEVICE int first_slice(int group) { return kShared ? 2 * group : 0; }
  static TS_DEVICE int slice_of(int step) { return kShared ? step / 2 * 4 + step % 2 : step; }

  Fragments<Element, max_of(kHeld, 1) * kProductDepth> queries_;
};

// output += weights V
template <class Element, ForwardShape kShape>
class NativeOutput {
 public:
  using ValueTile = hw::Tile<Element, kShape.keys,
                             in_panels(kShape.values_in_keys ? kShape.head_dim : kShape.value_dim)>;
  static constexpr int kChannels = kShape.part_channels();
  // Eight more columns of V, all ones, give the sums of the rounded weights that the residual
  // needs.
  static constexpr int kColumns = kChannels + (kShape.keeps_residual ? 8 : 0);
  using Output = hw::Accumulator<kColumns>;
  using Softmax = OnlineSoftmax;
  using Ones = hw::Tile<Element, kShape.keys, 64>;
  using Staging = OutputStaging<Element, kShape>;
  static constexpr bool kSpaced = kShape.keeps_residual && kShape.value_dim == 128 &&
                                  kShape.key_stages == 2 && sizeof(Staging) == sizeof(ValueTile);
  using Plain = OutputMemory<ValueTile, kShape.key_stages, Staging>;
  using Memory = std::conditional_t<
      kSpaced, SpacedOutputMemory<Ones, Staging>,
      std::conditional_t<kShape.keeps_residual, WithScratch<Plain, Ones>, Plain>>;

  // By the whole block, at its start.
  static TS_DEVICE void fill([[maybe_unused]] Memory& memory) {
    if constexpr (kShape.keeps_residual) {
      constexpr int kThreads = (1 + kShape.math_groups) * hw::kWarpgroupSize;
      const std::uint32_t pair = hw::pack<Element>(1, 1);
      static_assert(kShape.keys <= kThreads);
      if (hw::thread_index() >= kShape.keys) return;
      hw::store_shared(memory.scratch.at(hw::thread_index(), 0), Chunk{pair, pair, pair, pair});
      hw::fence_async_shared();
    }
  }

  static RowMap map_values(const ForwardProblem& problem, const eight_bit::Quantized&) {
    return map_v<ValueTile>(problem);
  }

  static TS_DEVICE RowsAt values_of(const ForwardParams&, const RowsAt& keys, int /*sequence*/) {
    return keys;
  }

  static TS_DEVICE WeightRange weight_range() { return weight_range_of<Element>(); }

  TS_DEVICE explicit NativeOutput(Memory& memory) : memory_(memory) {}

  TS_DEVICE void take_weights(const hw::Accumulator<kShape.keys>& weights) {
    round_to_fragments(weights, weights_);
  }

  // A number that is not negative, and known only once they have been rounded.
  [[nodiscard]] TS_DEVICE float first_weights() const {
    std::uint32_t bits = 0;
    TS_UNROLL
    for (int word = 0; word < 8; ++word) bits |= weights_[word / 4][word % 4];
    return same_bits<float>(bits);
  }

  TS_DEVICE void clear_weights() { weights_ = {}; }

  // `first`: of its work item.
  TS_DEVICE void start(int stage, bool first, int first_channel = 0) {
    pin();
    if constexpr (kShape.keeps_residual) {
      start_with_sums(stage, first, first_channel);
    } else {
      hw::start_product<kSteps>(output_, weights_,
                                memory_.values[stage].columns_from(first_channel), !first);
    }
  }

  TS_DEVICE void pin() { hw::pin(output_, weights_); }

  // Between two steps of one work item.
  TS_DEVICE void carry_on(bool shifted, const RowPair& correction) {
    if (!shifted) return;
    hw::stamp(hw::Stage::kRescale);
    scale_rows(output_, correction);
  }

  // After an item's last step: its output, not yet normalized.
  TS_DEVICE const Output& finish(const ForwardParams&, const ForwardQueue&,
                                 const RowPair& /*weight_sums*/) {
    return output_;
  }

  TS_DEVICE Output& sums() { return output_; }

  [[nodiscard]] TS_DEVICE RowPair rounded_sums() const {
    if constexpr (kShape.keeps_residual)
      return {output_[kColumns / 2 - 4], output_[kColumns / 2 - 2]};
    return {};
  }

 private:
  static constexpr int kSteps = kShape.keys / kProductDepth;

  // A product of eight columns takes as long as one of 32, and each reads the weights again. So the
  // ones are the next panel of as many of V's whole panels as can be evenly spaced with them.
  TS_DEVICE void start_with_sums(int stage, bool first, int first_channel) {
    constexpr int kPanel = ValueTile::kPanelColumns;
    constexpr int kJoined = kSpaced ? 2 : kChannels % kPanel == 0 ? 1 : 0;
    constexpr int kAlone = kChannels - kJoined * kPanel;
    const int first_panel = first_channel / kPanel;
    const hw::SharedAddress ones = memory_.scratch.panel(0);
    const auto alone = ValueTile::columns_at(memory_.value_panel(stage, first_panel));
    const hw::SharedAddress from =
        kJoined == 0 ? ones : memory_.value_panel(stage, first_panel + kAlone / kPanel);
    const auto joined =
        ValueTile::columns_at(from, (ones.offset - from.offset) / max_of(kJoined, 1));
    hw::wgmma_fence();
    TS_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      if constexpr (kAlone > 0)
        hw::wgmma_on<0, kAlone>(output_, weights_[k], alone[k], !first || k > 0);
      hw::wgmma_on<kAlone, kColumns - kAlone>(output_, weights_[k], joined[k], !first || k > 0);
    }
    hw::wgmma_commit();
  }

  Memory& memory_;
  Fragments<Element, kShape.keys> weights_;
  Output output_;
};

}  // namespace tilesieve::attn::sm90
