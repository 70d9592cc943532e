// What the forward kernels with score modifiers do for a thread's two rows.
#pragma once

#include "attention/common/softmax.cuh"
#include "attention/schedule/forward.cuh"
#include "attention/score/pairs.cuh"

namespace tilesieve::attn {

TS_DEVICE RowPairs pairs_of(const Slab& slab, const mask::HeadPacking& packing, int first_key,
                            int lane) {
  const auto upper = packing.within_slab(lane / 4);
  const auto lower = packing.within_slab(lane / 4 + 8);
  return {slab.batch,
          {slab.head + upper.head, slab.head + lower.head},
          {slab.queries.begin + upper.query, slab.queries.begin + lower.query},
          first_key + lane % 4 * 2,
          first_key};
}

// After the weights have been summed.
template <int kKeys>
TS_DEVICE void drop_weights(const Draws<mask::Axis::kRows>& draws, const Dropout& dropout,
                            hw::Accumulator<kKeys>& weights) {
  draws.for_each<kKeys>(dropout, [&](int i, bool dropped) {
    if (dropped) weights[i] = 0;
  });
}

TS_DEVICE RowPair output_factors(const OnlineSoftmax::Totals& totals, const Dropout& dropout) {
  if (!dropout.drops()) return totals.normalizer;
  return {totals.normalizer[0] * dropout.gain, totals.normalizer[1] * dropout.gain};
}

// What dropout leaves of the rounded weights says nothing of their whole sum.
TS_DEVICE RowPair residual_factors(const OnlineSoftmax::Totals& totals, const RowPair& rounded_sums,
                                   const Dropout& dropout) {
  return dropout.drops() ? output_factors(totals, dropout) : totals.normalizer_by(rounded_sums);
}

// Additive masks use the lowest float, which would overflow in base 2. This keeps the order of such
// logits, and nothing else about them can matter to a weight.
template <int kKeys>
TS_DEVICE void squeeze_lowest_logits(hw::Accumulator<kKeys>& logits, RowPair& maxima) {
  const auto is_too_low = [](float logit) { return logit <= kLowestBias && logit != -kInfinity; };
  const auto squeezed = [](float logit) {
    return hw::max(logit, hw::fma(logit, 0.25F, 0.75F * kLowestBias));
  };
  if (hw::warp_any(is_too_low(maxima[0]) || is_too_low(maxima[1]))) [[unlikely]] {
    TS_UNROLL
    for (int i = 0; i < logits.kSize; ++i) logits[i] = squeezed(logits[i]);
    maxima = {squeezed(maxima[0]), squeezed(maxima[1])};
  }
}

// Each row's largest score so far.
class LargestScores {
 public:
  // The row_maxima of scores that have been modified and hidden.
  TS_DEVICE void follow(const RowPair& maxima) {
    raise({quad_max(maxima[0]), quad_max(maxima[1])});
  }

  TS_DEVICE void raise(const RowPair& maxima) {
    largest_ = {hw::max(largest_[0], maxima[0]), hw::max(largest_[1], maxima[1])};
  }

  // Whether `raise` may be given bounds that are never below zero.
  [[nodiscard]] TS_DEVICE bool reached_zero() const {
    return min_of(largest_[0], largest_[1]) >= 0;
  }

  [[nodiscard]] TS_DEVICE RowPair of_quad(float factor) const {
    return {quad_max(largest_[0]) * factor, quad_max(largest_[1]) * factor};
  }

 private:
  RowPair largest_{-kInfinity, -kInfinity};
};

// Follows a forward kernel that has written problem.row_maxima.
void launch_max_logit(const ForwardProblem& problem, Stream stream);

}  // namespace tilesieve::attn
