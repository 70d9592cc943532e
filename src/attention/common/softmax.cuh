// The online softmax of a thread's two rows, which it shares with the other lanes of its quad.
#pragma once

#include <cmath>
#include <type_traits>

#include "attention/fragments.cuh"
#include "attention/lane_reduce.cuh"
#include "core/float16.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

using RowPair = hw::Array<float, 2>;

TS_DEVICE float quad_max(float value) { return max_over<4>(value); }
TS_DEVICE float quad_sum(float value) { return sum_over<4>(value); }

template <int kColumns>
TS_DEVICE void scale_rows(hw::Accumulator<kColumns>& values, const RowPair& factors) {
  TS_UNROLL
  for (int i = 0; i < values.kSize; ++i) values[i] *= factors[row_of_element(i)];
}

// In eight chains: with fewer, each maximum would wait for the one before it.
template <int kColumns>
TS_DEVICE RowPair row_maxima(const hw::Accumulator<kColumns>& values) {
  hw::Array<float, 8> chains;
  TS_UNROLL
  for (int i = 0; i < values.kSize; ++i) {
    chains[i % 8] = i < 8 ? values[i] : hw::max(chains[i % 8], values[i]);
  }
  const auto of_row = [&](int i) {
    return hw::max(hw::max(chains[i], chains[i + 1]), hw::max(chains[i + 4], chains[i + 5]));
  };
  return {of_row(0), of_row(2)};
}

// Each row's largest element, or zero if that is larger. Three integers take one comparison, and
// floats above zero order as their bits do.
template <int kColumns>
TS_DEVICE RowPair row_bounds(const hw::Accumulator<kColumns>& values) {
  hw::Array<int, 4> chains{};
  TS_UNROLL
  for (int i = 0; i < values.kSize; i += 2) {
    int& chain = chains[i / 2 % 4];
    chain = hw::max_of_three(chain, same_bits<int>(values[i]), same_bits<int>(values[i + 1]));
  }
  return {same_bits<float>(max_of(chains[0], chains[2])),
          same_bits<float>(max_of(chains[1], chains[3]))};
}

// A score's weight is 2^(factor * score + offset). Factors are positive.
struct Exponent {
  RowPair factor;
  RowPair offset{-0.F, -0.F};  // adding it changes no bit, so the compiler leaves it out

  // NaN stays NaN.
  [[nodiscard]] TS_DEVICE float unshifted(float score, int row) const {
    return min_of(hw::fma(score, factor[row], offset[row]), -kNoShift);
  }

  [[nodiscard]] TS_DEVICE float shifted(float score, int row, float shift) const {
    return hw::fma(score, factor[row], offset[row] - shift);
  }
};

// As powers of two: a shift puts its row's largest weight at `lifted`, and follows the maximum only
// once a weight passes `highest`. So most steps skip the shuffles and the rescaling of the output.
struct WeightRange {
  float lifted;
  float highest;
};

// fp16 has few exponents, so its weights are lifted: those down to 2^-25 of the largest stay
// normal.
template <class Element>
TS_DEVICE WeightRange weight_range_of() {
  return std::is_same_v<Element, Float16> ? WeightRange{11, 15.9F} : WeightRange{0, 8};
}

struct RowTotal {
  float normalizer;
  float lse;
};

// `sink` is one more logit with no value; -inf for none.
TS_DEVICE RowTotal total_of(float shift, float sum, float sink) {
  const float top = hw::max(shift, sink * kLog2E);
  const float correction = hw::exp2(shift - top);
  const float total = hw::fma(sum, correction, hw::exp2(sink * kLog2E - top));
  if (sum == 0) return {0, sink};
  return {correction * hw::reciprocal(total), (top + hw::log2(total)) * kLn2};
}

// What a row's normalizer would be, had its weights been summed after their rounding.
TS_DEVICE float rounded_normalizer(float normalizer, float sum, float rounded_sum) {
  return normalizer * hw::reciprocal(hw::fma(normalizer, rounded_sum - sum, 1));
}

// Joins a row's sums over earlier and later keys. Keys that the row does not see change no bit.
struct Fold {
  float shift;
  float of_earlier;
  float of_later;

  static TS_DEVICE Fold of(float earlier_shift, float later_shift) {
    const float shift = hw::max(earlier_shift, later_shift);
    return {shift, hw::exp2(earlier_shift - shift), hw::exp2(later_shift - shift)};
  }

  TS_DEVICE float operator()(float earlier, float later) const {
    return hw::fma(later, of_later, earlier * of_earlier);
  }
};

struct SoftmaxTotals {
  RowPair normalizer;
  RowPair lse;
  RowPair sum;  // of the weights
  RowPair shift;

  static TS_DEVICE SoftmaxTotals of(const RowPair& shift, const RowPair& sum,
                                    const RowPair& sinks) {
    const RowTotal upper = total_of(shift[0], sum[0], sinks[0]);
    const RowTotal lower = total_of(shift[1], sum[1], sinks[1]);
    return {{upper.normalizer, lower.normalizer}, {upper.lse, lower.lse}, sum, shift};
  }

  TS_DEVICE void amplify(float gain) { normalizer = {normalizer[0] * gain, normalizer[1] * gain}; }

  [[nodiscard]] TS_DEVICE RowPair normalizer_by(const RowPair& rounded_sums) const {
    return {rounded_normalizer(normalizer[0], sum[0], rounded_sums[0]),
            rounded_normalizer(normalizer[1], sum[1], rounded_sums[1])};
  }
};

// A shift is a rounded product, and the multiply-add that subtracts it does not round its own.
// Beyond this, the two differ by enough to matter; beyond 2^31, by enough to overflow a weight.
inline constexpr float kHugeShift = 1024;

// The shift that puts the weight of an unshifted exponent at 2^lifted.
TS_DEVICE float shift_for(float level, float lifted) {
  return fabsf(level) > kHugeShift ? level : level - lifted;
}

// The rule for 16-bit weights: a shift only rises.
struct RisingShifts {
  // Whether the warp's shifts may stay where no weight is too large. `tops` are shifted exponents.
  static TS_DEVICE bool suffice(const RowPair& /*tops*/, const RowPair& /*shifts*/) { return true; }

  // `largest` is the lane's own score.
  static TS_DEVICE float next(int row, float shift, float largest, const Exponent& exponent,
                              WeightRange range) {
    const float top = quad_max(largest);
    const float raised = hw::max(shift_for(exponent.unshifted(top, row), range.lifted), shift);
    const float if_modest = exponent.shifted(top, row, shift) > range.highest ? raised : shift;
    return fabsf(shift) > kHugeShift ? raised : if_modest;
  }
};

// `Rule` says where the shifts go.
template <class Rule>
class BasicOnlineSoftmax {
 public:
  using Totals = SoftmaxTotals;

  [[nodiscard]] TS_DEVICE float sum_so_far() const { return sum_[0] + sum_[1]; }

  TS_DEVICE void reset() {
    shift_ = {kNoShift, kNoShift};
    sum_ = {0, 0};
    rule_ = {};
  }

  // Whether `follow_maximum` would do nothing, given scores up to `bounds`, and no lane `objects`.
  [[nodiscard]] TS_DEVICE bool keeps_shifts(const RowPair& bounds, const Exponent& exponent,
                                            bool objects = false) const {
    const RowPair tops{exponent_of(bounds[0], 0, exponent), exponent_of(bounds[1], 1, exponent)};
    const bool suffice = rule_.suffice(tops, shift_);
    return !hw::warp_any(!(hw::max(tops[0], tops[1]) <= highest_) | objects) && suffice;
  }

  // Whether any of the warp's rows has yet to see a key.
  [[nodiscard]] TS_DEVICE bool lacks_a_shift() const {
    return hw::warp_any(min_of(shift_[0], shift_[1]) == kNoShift);
  }

  // Whether no weight since `before` can have been too large: one would have lifted its sum
  // further.
  [[nodiscard]] TS_DEVICE bool grew_modestly(const BasicOnlineSoftmax& before, WeightRange range,
                                             bool objects) const {
    constexpr float kMargin = 0.99F;  // for the exponential's error
    const float most = highest_ > 0 ? kMargin * exp2f(range.highest) : 0;
    return !hw::warp_any(!(sum_[0] < before.sum_[0] + most) | !(sum_[1] < before.sum_[1] + most) |
                         objects);
  }

  // Whether all of the warp's weights would be zero, given scores up to `bounds`.
  [[nodiscard]] TS_DEVICE bool underflows(const RowPair& bounds, const Exponent& exponent) const {
    constexpr float kBelowAllFloats = -151;
    return !hw::warp_any(!(exponent_of(bounds[0], 0, exponent) < kBelowAllFloats) |
                         !(exponent_of(bounds[1], 1, exponent) < kBelowAllFloats));
  }

  // Comes before `exponentiate`, and may restate the scores and their exponent for it. Returns
  // whether the warp changed its shifts, in which case all that was summed with earlier weights
  // must be multiplied by `correction`.
  template <int kColumns>
  TS_DEVICE bool follow_maximum(hw::Accumulator<kColumns>& scores, Exponent& exponent,
                                WeightRange range, RowPair& correction) {
    return follow_maximum(scores, row_maxima(scores), exponent, range, correction);
  }

  // The same, given the scores' row_maxima.
  template <int kColumns>
  TS_DEVICE bool follow_maximum(hw::Accumulator<kColumns>& scores, const RowPair& largest,
                                Exponent& exponent, WeightRange range, RowPair& correction) {
    if (keeps_shifts(largest, exponent)) return false;
    move_shifts(scores, largest, exponent, range, correction);
    return true;
  }

  // The same without asking whether any row needs it.
  template <int kColumns>
  TS_DEVICE void move_shifts(hw::Accumulator<kColumns>& scores, const RowPair& largest,
                             Exponent& exponent, WeightRange range, RowPair& correction) {
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      // Each row decides for itself, so that its bits do not depend on its neighbours.
      const float shift = rule_.next(row, shift_[row], largest[row], exponent, range);
      correction[row] = hw::exp2(shift_[row] - shift);
      sum_[row] *= correction[row];
      shift_[row] = shift;
    }
    highest_ = range.highest;
    if (hw::warp_any(is_huge(shift_[0]) || is_huge(shift_[1]))) [[unlikely]] {
      highest_ = -kInfinity;
      round_before_shifting(scores, exponent);
    }
  }

  // Makes the weights of the columns from kBegin to kEnd, in the place of their scores.
  template <int kBegin, int kEnd, int kColumns>
  TS_DEVICE void exponentiate(hw::Accumulator<kColumns>& weights, const Exponent& exponent) {
    TS_UNROLL
    for (int i = kBegin / 2; i < kEnd / 2; ++i) {
      const int row = row_of_element(i);
      weights[i] = hw::exp2(exponent_of(weights[i], row, exponent));
      sum_[row] += weights[i];
    }
  }

  [[nodiscard]] TS_DEVICE Totals finish(const RowPair& sinks) const {
    return Totals::of(shift_, {quad_sum(sum_[0]), quad_sum(sum_[1])}, sinks);
  }

 private:
  static TS_DEVICE bool is_huge(float shift) {
    return fabsf(shift) > kHugeShift && shift != kNoShift;
  }

  template <int kColumns>
  TS_DEVICE void round_before_shifting(hw::Accumulator<kColumns>& scores,
                                       Exponent& exponent) const {
    hw::keep_branch();
    const RowPair inverse{hw::reciprocal(exponent.factor[0]), hw::reciprocal(exponent.factor[1])};
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const int row = row_of_element(i);
      if (!is_huge(shift_[row])) continue;
      scores[i] = (exponent.unshifted(scores[i], row) - shift_[row]) * inverse[row];
    }
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      if (is_huge(shift_[row])) exponent.offset[row] = shift_[row];
    }
  }

  [[nodiscard]] TS_DEVICE float exponent_of(float score, int row, const Exponent& exponent) const {
    return exponent.shifted(score, row, shift_[row]);
  }

  RowPair shift_{kNoShift, kNoShift};  // subtracted from every exponent
  RowPair sum_{0, 0};                  // of this thread's columns
  float highest_ = -kInfinity;         // that an exponent may be; none passes beside a huge shift
  Rule rule_;
};

using OnlineSoftmax = BasicOnlineSoftmax<RisingShifts>;

}  // namespace tilesieve::attn
