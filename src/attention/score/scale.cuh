// From the product QK to the exponent of a weight, for both passes.
#pragma once

#include "attention/fragments.cuh"
#include "attention/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

// A weight is 2^(to_exponent * x), where x is QK, or tanh(to_tanh * QK) under a soft cap.
struct ScoreScale {
  float to_exponent;
  float to_tanh;
  bool capped;
  float hidden = -kInfinity;  // a hidden score, where ptxas cannot fold it

  static ScoreScale of(const ForwardProblem& problem) {
    if (problem.softcap == 0) return {problem.scale * kLog2E, 0, false};
    return {problem.softcap * kLog2E, problem.scale / problem.softcap, true};
  }

  template <int kColumns>
  TS_DEVICE void cap(hw::Accumulator<kColumns>& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) scores[i] = hw::tanh(scores[i] * to_tanh);
  }
};

}  // namespace tilesieve::attn
