// From the product QK to the exponent of a weight, for both passes.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>

#include "attention/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The shift of a row that has seen nothing. Finite, so that it never computes inf - inf.
inline constexpr float kNoShift = std::numeric_limits<float>::lowest();

// Eight 16-bit channels: what a thread moves to or from global memory at once.
using Chunk = hw::Vector<std::uint32_t, 4>;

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

// Which of a thread's two rows holds element i of an accumulator.
TS_DEVICE constexpr int row_of_element(int i) { return i / 2 % 2; }

// An accumulator as the left operand of the next product.
template <class Element, int kColumns>
using Fragments = hw::Array<hw::Fragment<Element>, kColumns / 16>;

template <class Element, int kColumns>
TS_DEVICE void round_to_fragments(const hw::Accumulator<kColumns>& from,
                                  Fragments<Element, kColumns>& to) {
  TS_UNROLL
  for (int i = 0; i < from.kSize; i += 2)
    to[i / 8][i / 2 % 4] = hw::pack<Element>(from[i], from[i + 1]);
}

}  // namespace tilesieve::attn
