// The activations. All the smooth ones are x * sigmoid(x * p(x^2)) for a polynomial p, so one piece
// of code serves them, with p's coefficients as an argument.
#pragma once

#include <numbers>

#include "gemm/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

class SmoothGate {
 public:
  explicit SmoothGate(Activation activation) {
    using Polynomial = hw::Array<double, kTerms>;
    constexpr Polynomial kSilu{1};
    constexpr Polynomial kGeluTanh{1.5957691216, 1.5957691216 * 0.044715};
    // A minimax fit to the logit of the normal distribution: GELU is off by under 1e-7.
    constexpr Polynomial kGelu{1.59576843,     0.0726685687,    -6.6261301e-05, -0.000110479893,
                               7.93815539e-06, -2.66888495e-07, 3.61112595e-09};
    const Polynomial& p = activation == Activation::kGelu       ? kGelu
                          : activation == Activation::kGeluTanh ? kGeluTanh
                                                                : kSilu;
    for (int i = 0; i < kTerms; ++i) terms_[i] = static_cast<float>(-std::numbers::log2e * p[i]);
  }

  TS_DEVICE float operator()(float x) const {
    const float square = min_of(x * x, 1e4F);  // far into saturation, and finite
    float p = terms_[kTerms - 1];
    TS_UNROLL
    for (int i = kTerms - 2; i >= 0; --i) p = hw::fma(p, square, terms_[i]);
    return gate(x, p);
  }

  // The same bits for SiLU, whose p is a constant.
  [[nodiscard]] TS_DEVICE float silu(float x) const { return gate(x, terms_[0]); }

 private:
  static TS_DEVICE float gate(float x, float p) { return x * hw::reciprocal(1 + hw::exp2(x * p)); }

  static constexpr int kTerms = 7;
  hw::Array<float, kTerms> terms_{};
};

template <int kCount, std::size_t kAlignment>
TS_DEVICE void activate(hw::Array<float, kCount, kAlignment>& values, Activation activation,
                        const SmoothGate& smooth_gate) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = values[i] < 0 ? 0 : values[i];  // keeps a NaN
  } else if (activation == Activation::kSilu) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = smooth_gate.silu(values[i]);
  } else {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = smooth_gate(values[i]);
  }
}

}  // namespace tilesieve::gemm
