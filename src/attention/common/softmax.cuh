// The running softmax of a thread's two rows, which it shares with the other lanes of its quad.
#pragma once

#include "attention/common/scores.cuh"
#include "core/float16.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

using RowPair = hw::Array<float, 2>;

TS_DEVICE float quad_max(float value) {
  value = hw::max(value, hw::shuffle_xor(value, 1));
  return hw::max(value, hw::shuffle_xor(value, 2));
}

TS_DEVICE float quad_sum(float value) {
  value += hw::shuffle_xor(value, 1);
  return value + hw::shuffle_xor(value, 2);
}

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

// Each row's largest element as an integer, or zero if that is larger. Three integers take one
// comparison, and floats above zero order as their bits do.
template <int kColumns, class Number>
TS_DEVICE hw::Array<int, 2> largest_bits(const hw::Accumulator<kColumns, Number>& values) {
  hw::Array<int, 4> chains{};
  TS_UNROLL
  for (int i = 0; i < values.kSize; i += 2) {
    int& chain = chains[i / 2 % 4];
    chain = hw::max_of_three(chain, same_bits<int>(values[i]), same_bits<int>(values[i + 1]));
  }
  return {max_of(chains[0], chains[2]), max_of(chains[1], chains[3])};
}

// A score's weight is 2^(factor * score + offset). Factors are positive.
struct Exponent {
  RowPair factor;
  RowPair offset{-0.F, -0.F};  // adding it changes no bit, so the compiler leaves it out
};

// As powers of two: a shift puts its row's largest weight at `lifted`, and follows the maximum only
// once a weight passes `highest`. So most steps skip the shuffles and the rescaling of the output.
struct WeightRange {
  float lifted;
  float highest;
};

class RunningSoftmax {
 public:
  struct Totals {
    RowPair normaliser;
    RowPair lse;
    RowPair sum;  // of the weights
  };

  [[nodiscard]] TS_DEVICE float sum_so_far() const { return sum_[0] + sum_[1]; }

  TS_DEVICE void reset() {
    shift_ = {kNoShift, kNoShift};
    sum_ = {0, 0};
  }

  // Whether `follow_maximum` would do nothing, given scores up to `bounds`.
  [[nodiscard]] TS_DEVICE bool keeps_shifts(const RowPair& bounds, const Exponent& exponent,
                                            WeightRange range) const {
    const bool first_fits = exponent_of(bounds[0], 0, exponent) <= range.highest;
    const bool second_fits = exponent_of(bounds[1], 1, exponent) <= range.highest;
    return !hw::warp_any(!(first_fits && second_fits));
  }

  // Comes before `weigh`. Returns whether the warp changed its shifts, in which case all that was
  // summed with earlier weights must be multiplied by `correction`.
  template <int kColumns>
  TS_DEVICE bool follow_maximum(const hw::Accumulator<kColumns>& scores, const Exponent& exponent,
                                WeightRange range, RowPair& correction) {
    const RowPair largest = row_maxima(scores);
    const bool shifted =
        hw::warp_any(hw::max(exponent_of(largest[0], 0, exponent),
                             exponent_of(largest[1], 1, exponent)) > range.highest);
    if (shifted) {
      TS_UNROLL
      for (int row = 0; row < 2; ++row) {
        // Each row decides for itself, so that its bits do not depend on its neighbours.
        const float top = quad_max(largest[row]);
        const float anew = hw::fma(top, exponent.factor[row], exponent.offset[row] - range.lifted);
        const float shift = exponent_of(top, row, exponent) > range.highest ? anew : shift_[row];
        correction[row] = hw::exp2(shift_[row] - shift);
        sum_[row] *= correction[row];
        shift_[row] = shift;
      }
    }
    return shifted;
  }

  // Weighs the columns from kBegin to kEnd, given score(i) for each element.
  template <int kBegin, int kEnd, int kColumns, class Score>
  TS_DEVICE void weigh(hw::Accumulator<kColumns>& weights, Score score, const Exponent& exponent) {
    TS_UNROLL
    for (int i = kBegin / 2; i < kEnd / 2; ++i) {
      const int row = row_of_element(i);
      weights[i] = hw::exp2(exponent_of(score(i), row, exponent));
      sum_[row] += weights[i];
    }
  }

  // `sink` is one more logit with no value; -inf for none.
  [[nodiscard]] TS_DEVICE Totals finish(float sink) const {
    Totals totals;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sum_[row]);
      const float shift = hw::max(shift_[row], sink * kLog2E);
      const float correction = hw::exp2(shift_[row] - shift);
      const float total = hw::fma(sum, correction, hw::exp2(sink * kLog2E - shift));
      totals.sum[row] = sum;
      totals.normaliser[row] = sum == 0 ? 0 : correction * hw::reciprocal(total);
      totals.lse[row] = sum == 0 ? sink : (shift + hw::log2(total)) * kLn2;
    }
    return totals;
  }

 private:
  [[nodiscard]] TS_DEVICE float exponent_of(float score, int row, const Exponent& exponent) const {
    return hw::fma(score, exponent.factor[row], exponent.offset[row] - shift_[row]);
  }

  RowPair shift_{kNoShift, kNoShift};  // subtracted from every exponent
  RowPair sum_{0, 0};                  // of this thread's columns
};

}  // namespace tilesieve::attn
