// From the product QK to the exponent of a weight, for both passes.
#pragma once

#include <cmath>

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

  // For a kernel that adds to scores before it scales them, which a vanishing scale does not allow.
  // A soft cap of 1 applies the scale first, and changes no such score.
  static ScoreScale invertible(ForwardProblem problem) {
    constexpr float kVanishing = 0x1p-100F;
    if (problem.softcap == 0 && std::abs(problem.scale) < kVanishing) problem.softcap = 1;
    return of(problem);
  }

  static ScoreScale forward(const ForwardProblem& problem) {
    return problem.modifiers.has_alibi() ? invertible(problem) : of(problem);
  }

  template <int kColumns>
  TS_DEVICE void cap(hw::Accumulator<kColumns>& scores) const {
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) scores[i] = hw::tanh(scores[i] * to_tanh);
  }
};

}  // namespace tilesieve::attn
