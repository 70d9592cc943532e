// The online softmax for e4m3 weights, whose range is too short for the tail behind a sink. A row's
// shift here also moves down, to a tile whose weights are all small.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"

namespace tilesieve::attn::sm90 {

class Fp8Softmax : public OnlineSoftmax {
 public:
  // A tile's largest weight is put at 2^5, which leaves room for the next tiles' to differ. Numbers
  // up to 2^8.85 round to e4m3's largest.
  static TS_DEVICE WeightRange range() { return {5, 8.85F}; }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels know the type
  TS_DEVICE void reset() {
    OnlineSoftmax::reset();
    floor_ = {kNoShift, kNoShift};
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels know the type
  [[nodiscard]] TS_DEVICE bool keeps_shifts(const RowPair& bounds, const Exponent& exponent,
                                            WeightRange range) const {
    constexpr std::uint32_t kQuads = 0x11111111;
    std::uint32_t settled = kQuads;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      std::uint32_t lanes = hw::ballot(!is_faint(bounds[row], row, exponent));
      lanes |= lanes >> 2;
      settled &= lanes | lanes >> 1;
    }
    const bool fit = OnlineSoftmax::keeps_shifts(bounds, exponent, range);
    return fit && settled == kQuads;
  }

  // A correction may be above 1.
  template <int kColumns>
  TS_DEVICE bool follow_maximum(hw::Accumulator<kColumns>& scores, Exponent& exponent,
                                WeightRange range, RowPair& correction) {
    const RowPair largest = row_maxima(scores);
    if (keeps_shifts(largest, exponent, range)) return false;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float top = quad_max(largest[row]);
      const float level = unshifted(top, row, exponent);
      const float rest = unshifted(-quad_max(-largest[row]), row, exponent);
      const float lifted = level - rest > kPeak ? kHighestLift : range.lifted;
      const float anew = fabsf(level) > kHuge ? level : level - lifted;
      const bool follows = exponent_of(top, row, exponent) > range.highest ||
                           fabsf(shift_[row]) > kHuge ||
                           (is_faint(top, row, exponent) && top > -kInfinity);
      const float shift = follows ? hw::max(anew, floor_[row]) : shift_[row];
      floor_[row] = hw::max(floor_[row], fabsf(shift) > kHuge - kDepth ? shift : shift - kDepth);
      correction[row] = hw::exp2(shift_[row] - shift);
      sum_[row] *= correction[row];
      shift_[row] = shift;
    }
    has_huge_ = hw::warp_any(is_huge(shift_[0]) || is_huge(shift_[1]));
    if (has_huge_) [[unlikely]] {
      round_before_shifting(scores, exponent);
    }
    return true;
  }

 private:
  // All are exponents. A weight that stands kPeak above some lane's largest becomes 448, so that
  // its tile gets all of e4m3's range.
  static constexpr float kPeak = 6;
  static constexpr float kHighestLift = 8.807355F;
  static constexpr float kFaint = 0;
  static constexpr float kDepth = 40;

  [[nodiscard]] TS_DEVICE bool is_faint(float score, int row, const Exponent& exponent) const {
    return exponent_of(score, row, exponent) < kFaint && shift_[row] > floor_[row];
  }

  RowPair floor_{kNoShift, kNoShift};  // kDepth below the highest shift so far: sums stay finite
};

}  // namespace tilesieve::attn::sm90
