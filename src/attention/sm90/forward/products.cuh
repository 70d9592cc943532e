// The forward kernel's two products on 16-bit operands, as one math thread holds them. The 8-bit
// modes plug in others with the same members: see attention/eight_bit.
#pragma once

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/params.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

// scores = Q K^T
template <class Element, ForwardShape kShape>
class NativeScores {
 public:
  using KeyTile = hw::Tile<Element, kShape.keys, kShape.head_dim>;
  using Scores = hw::Accumulator<kShape.keys>;

  static hw::TensorMap map_keys(const ForwardProblem& problem, const eight_bit::Quantized&) {
    return map_k<KeyTile>(problem);
  }

  // Takes the warp's rows into registers.
  template <class QueryTile>
  TS_DEVICE void hold_queries(const ForwardParams&, const ForwardStep&, const QueryTile& tile,
                              int first_row) {
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      const auto words = hw::load_matrices(tile.at(first_row + lane % 16, 16 * k + lane / 16 * 8));
      TS_UNROLL
      for (int word = 0; word < 4; ++word) queries_[k][word] = words[word];
    }
  }

  // On the queries in registers.
  TS_DEVICE void start(Scores& scores, const KeyTile& keys, int /*key_tile*/) {
    hw::pin(queries_);
    hw::start_product<kSteps>(scores, queries_, keys.rows_from(0), false);
  }

  // On one warpgroup's queries in shared memory.
  template <class QueryTile>
  TS_DEVICE void start(Scores& scores, const QueryTile& queries, int group, const KeyTile& keys) {
    hw::start_product<kSteps>(scores, queries.rows_from(group * kWarpgroupRows), keys.rows_from(0),
                              false);
  }

  // After the wait for the product.
  static TS_DEVICE void pin(Scores& scores) { hw::pin(scores); }

  // The next three serve a step without a soft cap, straight from the product.
  static TS_DEVICE Exponent exponent(const ForwardParams& params) {
    return {{params.scale.to_exponent, params.scale.to_exponent}};
  }

  static TS_DEVICE float score(const Scores& scores, int i) { return scores[i]; }

  // No score of a row is larger.
  static TS_DEVICE RowPair bounds(const Scores& scores) {
    const auto bits = largest_bits(scores);
    return {same_bits<float>(bits[0]), same_bits<float>(bits[1])};
  }

  // For any step: completes `scores`, and returns how they become weights.
  static TS_DEVICE Exponent finish(const ForwardParams& params, Scores& scores) {
    if (params.scale.capped) params.scale.cap(scores);
    return exponent(params);
  }

 private:
  static constexpr int kSteps = kShape.head_dim / kProductDepth;

  Fragments<Element, kShape.head_dim> queries_;
};

// output += weights V
template <class Element, ForwardShape kShape>
class NativeOutput {
 public:
  using ValueTile = hw::Tile<Element, kShape.keys, kShape.value_dim>;
  using Output = hw::Accumulator<kShape.value_dim>;
  using Scratch = hw::NoSharedMemory;

  static hw::TensorMap map_values(const ForwardProblem& problem, const eight_bit::Quantized&) {
    return map_v<ValueTile>(problem);
  }

  static TS_DEVICE hw::Coordinates<4> corner_of(const ForwardParams&, const ForwardStep& step) {
    return corner(step.batch, step.key_tile * kShape.keys, step.kv_head);
  }

  // Such weights still fit fp16.
  static TS_DEVICE WeightRange weight_range() { return {.lifted = 0, .highest = 8}; }

  TS_DEVICE explicit NativeOutput(Scratch&) {}

  TS_DEVICE void take_weights(const hw::Accumulator<kShape.keys>& weights) {
    round_to_fragments(weights, weights_);
  }

  // `first`: of its work item.
  TS_DEVICE void start(const ValueTile& values, bool first) {
    const auto columns = values.columns_from(0);
    pin();
    hw::start_product<kShape.keys / kProductDepth>(output_, weights_, columns, !first);
  }

  TS_DEVICE void pin() { hw::pin(output_, weights_); }

  // Between two steps of one work item.
  TS_DEVICE void carry_on(bool shifted, const RowPair& correction) {
    if (!shifted) return;
    hw::stamp(hw::Stage::kRescale);
    scale_rows(output_, correction);
  }

  // After an item's last step: its output, not yet normalised.
  TS_DEVICE const Output& finish(const ForwardParams&, const ForwardStep&,
                                 const RowPair& /*weight_sums*/) {
    return output_;
  }

 private:
  Fragments<Element, kShape.keys> weights_;
  Output output_;
};

}  // namespace tilesieve::attn::sm90
