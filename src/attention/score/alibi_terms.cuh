// ALiBi, on the two lines that a thread holds of a tile.
#pragma once

#include <cmath>

#include "attention/fragments.cuh"
#include "hw/hw.cuh"

namespace tilesieve::attn {

struct AlibiTerms {
  hw::Array<float, 2> slopes;   // in units of scores; below zero in any usual model
  hw::Array<int, 2> distances;  // signed, of the thread's first column

  [[nodiscard]] TS_DEVICE AlibiTerms moved_by(int columns) const {
    return {slopes, {distances[0] + columns, distances[1] + columns}};
  }

  template <int kColumns>
  TS_DEVICE void add_to(hw::Accumulator<kColumns>& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const int line = row_of_element(i);
      const float distance =
          static_cast<float>(distances[line]) + static_cast<float>(column_of_element(i));
      scores[i] = hw::fma(fabsf(distance), slopes[line], scores[i]);
    }
  }

  // Below the diagonal the terms are linear. They are then a ramp, which takes half the
  // instructions and raises no score, and a rest for each of the thread's lines.
  template <int kColumns>
  [[nodiscard]] TS_DEVICE bool is_linear() const {
    return (max_of(distances[0], distances[1]) <= -kColumns) & (hw::max(slopes[0], slopes[1]) <= 0);
  }

  template <int kColumns>
  TS_DEVICE void add_ramp_to(hw::Accumulator<kColumns>& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const auto back = static_cast<float>(kColumns - column_of_element(i));
      scores[i] = hw::fma(back, slopes[row_of_element(i)], scores[i]);
    }
  }

  template <int kColumns>
  [[nodiscard]] TS_DEVICE hw::Array<float, 2> rest(float factor) const {
    const auto of = [&](int line) {
      return static_cast<float>(-kColumns - distances[line]) * slopes[line] * factor;
    };
    return {of(0), of(1)};
  }
};

}  // namespace tilesieve::attn
