// What the backward kernels with score modifiers do for a thread's two keys.
#pragma once

#include "attention/common/row_numbers.cuh"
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

// Calls use(i, its row's numbers) for each element of a transposed tile. Two share each load(i).
template <int kRows, class Load, class Use>
TS_DEVICE void for_each_with_row(Load load, Use use) {
  TS_UNROLL
  for (int i = 0; i < hw::Accumulator<kRows>::kSize; ++i) {
    if (row_of_element(i) != 0) continue;
    const auto numbers = load(i);
    use(i, numbers);
    use(i + 2, numbers);
  }
}

// Of one step. `Numbers` are the rows'.
template <class Element, int kRows, class Numbers = SharedRowNumbers>
class ModifiedKeys {
 public:
  using Scores = hw::Accumulator<kRows>;

  // `centers_early`: something must come between `center` and `differentiate`, such as a soft cap's
  // slope. Otherwise dropout draws each pair only once.
  TS_DEVICE ModifiedKeys(const PairModifier& modifier, const KeyPairs& pairs, Numbers numbers,
                         bool centers_early)
      : modifier_(modifier),
        pairs_(pairs),
        numbers_(numbers),
        centers_late_(modifier.dropout.drops() && !centers_early) {}

  // V dO^T becomes the gradient of P, less delta.
  TS_DEVICE void center(Scores& d_p) const {
    if (centers_late_) return;
    if (modifier_.dropout.drops()) thin(d_p);
    for_each_with_row<kRows>([&](int i) { return numbers_.minus_delta(i); },
                             [&](int i, float minus_delta) { d_p[i] += minus_delta; });
  }

  // Scores that have had their soft cap become the weights P.
  TS_DEVICE void weigh(Scores& scores) const {
    modifier_.add<Element>(scores, pairs_);
    if (modifier_.has_bias()) {
      for_each_with_row<kRows>([&](int i) { return numbers_.minus_top(i); },
                               [&](int i, float minus_top) { scores[i] += minus_top; });
    }
    for_each_with_row<kRows>(
        [&](int i) { return numbers_.minus_lse(i); },
        [&](int i, float minus_lse) {
          scores[i] =
              hw::saturate(hw::exp2(hw::fma(scores[i], modifier_.to_exponent(), minus_lse)));
        });
  }

  // `d_p` becomes dS, and P what multiplied V.
  TS_DEVICE void differentiate(Scores& weights, Scores& d_p) const {
    if (centers_late_) {
      Scores minus_deltas;
      for_each_with_row<kRows>([&](int i) { return numbers_.minus_delta(i); },
                               [&](int i, float minus_delta) { minus_deltas[i] = minus_delta; });
      modifier_.for_each_draw<kRows>(pairs_, [&](int i, bool dropped) {
        const float gain = dropped ? 0 : modifier_.dropout.gain;
        d_p[i] = weights[i] * hw::fma(d_p[i], gain, minus_deltas[i]);
        weights[i] *= gain;
      });
      return;
    }
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_p[i] *= weights[i];
    if (modifier_.dropout.drops()) thin(weights);
  }

 private:
  TS_DEVICE void thin(Scores& values) const {
    modifier_.for_each_draw<kRows>(pairs_, [&](int i, bool dropped) {
      values[i] = dropped ? 0 : values[i] * modifier_.dropout.gain;
    });
  }

  const PairModifier& modifier_;
  KeyPairs pairs_;
  Numbers numbers_;
  bool centers_late_;
};

}  // namespace tilesieve::attn
