// More bits of `out`, from which the backward pass takes each row's dO . O.
//
// The gradients of a row's scores must sum to zero, or whatever its keys have in common leaks into
// dQ. For that, O must be finer than 16 bits, and a true mean: divided by the sum of the weights as
// the tensor cores saw them, rounded. That O lies within two units in the last place of `out`, so
// eight of its bits, two of which overlap those of `out`, tell it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/float16.hpp"
#include "core/portable.hpp"

namespace tilesieve::attn {

template <class Element>
struct Residual {
  // The lowest of the fp32 bits that it holds.
  static constexpr int kLowestBit = std::is_same_v<Element, BFloat16> ? 10 : 7;

  // Leaves the residual in byte 2.
  static TS_HOST_DEVICE std::uint32_t encode(float fine) {
    return same_bits<std::uint32_t>(fine) * (1U << (16 - kLowestBit)) + 0x8000U;
  }

  // Takes it from byte 3; the others are zero.
  static TS_HOST_DEVICE float decode(float out, std::uint32_t residual) {
    constexpr int kShift = 24 - kLowestBit;
    const auto bits = same_bits<std::uint32_t>(out);
    const int offset = static_cast<int>(residual - (bits << kShift)) >> kShift;
    return out == 0 ? out : same_bits<float>(bits + offset);
  }
};

// Of its address, in bytes, and of the channels that have one.
inline constexpr int kResidualAlignment = 8;

// Whole runs of 32 channels lie as the four lanes of a quad hold them.
inline constexpr int kResidualRun = 32;

TS_HOST_DEVICE constexpr int residual_position(int channel, int channels) {
  const int run = channel / kResidualRun * kResidualRun;
  if (run + kResidualRun > channels) return channel;
  return run + channel % 8 / 2 * 8 + channel % kResidualRun / 8 * 2 + channel % 2;
}

}  // namespace tilesieve::attn
