// What the backward kernels with score modifiers do for a thread's two keys.
#pragma once

#include <cstdint>

#include "attention/schedule/row_walk.cuh"
#include "attention/score/pairs.cuh"

namespace tilesieve::attn {

// The first pair of a transposed tile.
struct TileCorner {
  int batch;
  int head;
  int row;
  int key;

  static TS_DEVICE TileCorner of(const BackwardStep& step) {
    return {step.batch, step.head, step.rows.begin(), step.keys.begin()};
  }

  // Of a warp whose 16 keys begin `down` from the corner.
  [[nodiscard]] TS_DEVICE KeyPairs pairs(int down, int lane) const {
    const int first = key + down + lane / 4;
    return {batch, {head, head}, {first, first + 8}, row + lane % 4 * 2, key};
  }
};

// `numbers` below are the rows': see SharedRowNumbers.
template <class Element, int kRows>
class ModifiedKeys {
 public:
  using Scores = hw::Accumulator<kRows>;

  // Comes first in each step, and needs no product.
  TS_DEVICE void draw(const PairModifier& modifier, const KeyPairs& pairs) {
    if (!modifier.dropout.drops()) return;
    dropped_ = {};
    modifier.for_each_draw<kRows>(pairs, [&](int i, bool dropped) {
      if (dropped) dropped_[i / 32] |= 1U << i % 32;
    });
  }

  // Scores that have had their soft cap become the weights P.
  template <class Numbers>
  static TS_DEVICE void weigh(const PairModifier& modifier, const KeyPairs& pairs,
                              const Numbers& numbers, Scores& scores) {
    modifier.add<Element>(scores, pairs);
    if (modifier.has_bias()) {
      for_each_column([&](int i) { return numbers.minus_top(i); },
                      [&](int i, float minus_top) { scores[i] += minus_top; });
    }
    for_each_column(
        [&](int i) { return numbers.minus_lse(i); },
        [&](int i, float minus_lse) {
          scores[i] = hw::saturate(hw::exp2(hw::fma(scores[i], modifier.to_exponent(), minus_lse)));
        });
  }

  // V dO^T becomes the gradient of P, less delta.
  template <class Numbers>
  TS_DEVICE void center(const PairModifier& modifier, const Numbers& numbers, Scores& d_p) const {
    if (modifier.dropout.drops()) drop(d_p, 1);
    for_each_column([&](int i) { return numbers.minus_delta(i); },
                    [&](int i, float minus_delta) {
                      d_p[i] = hw::fma(d_p[i], modifier.dropout.gain, minus_delta);
                    });
  }

  // P becomes what multiplied V.
  TS_DEVICE void thin(const PairModifier& modifier, Scores& weights) const {
    if (modifier.dropout.drops()) drop(weights, modifier.dropout.gain);
  }

 private:
  // Calls use(i, its row's number) for each element. Two share each load(i).
  template <class Load, class Use>
  static TS_DEVICE void for_each_column(Load load, Use use) {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      if (row_of_element(i) != 0) continue;
      const float number = load(i);
      use(i, number);
      use(i + 2, number);
    }
  }

  TS_DEVICE void drop(Scores& values, float gain) const {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i)
      values[i] = (dropped_[i / 32] & 1U << i % 32) != 0 ? 0 : values[i] * gain;
  }

  hw::Array<std::uint32_t, ceil_div(Scores::kSize, 32)> dropped_{};
};

}  // namespace tilesieve::attn
