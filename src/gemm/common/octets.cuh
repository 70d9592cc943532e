// The arithmetic of quantizing, on eight neighbours in a row, which a thread moves together.
#pragma once

#include <cstdint>

#include "core/float16.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

inline constexpr int kOctet = 8;

template <class Element>
using Octet = hw::Array<std::uint32_t, kOctet * sizeof(Element) / 4, 16>;

template <class Element>
TS_DEVICE hw::Array<float, kOctet> widen(const Octet<Element>& octet) {
  hw::Array<float, kOctet> values;
  TS_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    if constexpr (sizeof(Element) == 2) {
      values[i] = hw::unpack<Element>(octet[i / 2])[i % 2];
    } else {
      values[i] = same_bits<float>(octet[i]);
    }
  }
  return values;
}

template <class Format>
TS_DEVICE hw::Vector<std::uint32_t, 2> narrow(const hw::Array<float, kOctet>& y) {
  const auto pair = [&](int i) -> std::uint32_t { return hw::pack_fp8<Format>(y[i], y[i + 1]); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// The largest magnitude. It passes over NaN, but not over an infinity.
template <class Element, int kCount>
TS_DEVICE float largest_in(const hw::Array<Octet<Element>, kCount>& octets) {
  constexpr int kWords = sizeof(Octet<Element>) / 4;
  std::uint32_t largest = 0;
  TS_UNROLL
  for (int i = 0; i < kCount * kWords; ++i) {
    const std::uint32_t word = octets[i / kWords][i % kWords];
    if constexpr (sizeof(Element) == 2) {
      largest = hw::larger_magnitudes<Element>(largest, word);
    } else {
      largest = same_bits<std::uint32_t>(
          hw::max(same_bits<float>(largest), __builtin_fabsf(same_bits<float>(word))));
    }
  }
  const auto values = widen<Element>({largest});
  return hw::max(__builtin_fabsf(values[0]), __builtin_fabsf(values[1]));
}

// Correctly rounded like `/`, in fewer instructions.
class Divisor {
 public:
  TS_DEVICE explicit Divisor(float divisor) : divisor_(divisor), inverse_(1 / divisor) {}

  // Whether nothing overflows for magnitudes up to `largest`.
  [[nodiscard]] TS_DEVICE bool serves(float largest) const {
    return divisor_ > 0x1p-60F && divisor_ < 0x1p60F && largest * inverse_ < 0x1p20F;
  }

  // Each estimate's own remainder corrects it.
  [[nodiscard]] TS_DEVICE hw::Array<float, kOctet> divide(hw::Array<float, kOctet> x) const {
    TS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const float estimate = x[i] * inverse_;
      x[i] = hw::fma(-hw::fma(estimate, divisor_, -x[i]), inverse_, estimate);
    }
    return x;
  }

 private:
  float divisor_;
  float inverse_;
};

}  // namespace tilesieve::gemm
