// The online softmax for e4m3 weights, whose range is too short for the tail behind a sink. A row's
// shift here also moves down, to a tile whose weights are all small, so a correction may be
// above 1.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"

namespace tilesieve::attn::sm90 {

class Fp8Shifts {
 public:
  // A tile's largest weight is put at 2^5, which leaves room for the next tiles' to differ. Numbers
  // up to 2^8.85 round to e4m3's largest.
  static TS_DEVICE WeightRange range() { return {5, 8.85F}; }

  // No row may be faint in all four lanes of its quad.
  [[nodiscard]] TS_DEVICE bool suffice(const RowPair& tops, const RowPair& shifts) const {
    constexpr std::uint32_t kFirstLanes = 0x11111111;
    std::uint32_t borrows = 0;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      // Taking 1 from a quad's votes turns the highest on only if it had none.
      const std::uint32_t votes = hw::ballot(!is_faint(tops[row], row, shifts[row]));
      borrows |= (votes - kFirstLanes) & ~votes;
    }
    return (borrows & kFirstLanes << 3) == 0;
  }

  TS_DEVICE float next(int row, float shift, float largest, const Exponent& exponent,
                       WeightRange range) {
    const float top = quad_max(largest);
    const float level = exponent.unshifted(top, row);
    const float rest = exponent.unshifted(-quad_max(-largest), row);
    const float anew = shift_for(level, level - rest > kPeak ? kHighestLift : range.lifted);
    const float shifted = exponent.shifted(top, row, shift);
    const bool follows = shifted > range.highest || fabsf(shift) > kHugeShift ||
                         (is_faint(shifted, row, shift) && top > -kInfinity);
    const float next = follows ? hw::max(anew, floor_[row]) : shift;
    floor_[row] = hw::max(floor_[row], fabsf(next) > kHugeShift - kDepth ? next : next - kDepth);
    return next;
  }

 private:
  // All are exponents. A weight that stands kPeak above some lane's largest becomes 448, so that
  // its tile gets all of e4m3's range.
  static constexpr float kPeak = 6;
  static constexpr float kHighestLift = 8.807355F;
  static constexpr float kFaint = 0;
  static constexpr float kDepth = 40;

  [[nodiscard]] TS_DEVICE bool is_faint(float shifted, int row, float shift) const {
    return shifted < kFaint && shift > floor_[row];
  }

  RowPair floor_{kNoShift, kNoShift};  // kDepth below the highest shift so far: sums stay finite
};

using Fp8Softmax = BasicOnlineSoftmax<Fp8Shifts>;

}  // namespace tilesieve::attn::sm90
