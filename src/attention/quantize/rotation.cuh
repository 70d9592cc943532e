// A row of Q or K that kLanes neighbouring lanes hold, and its Hadamard rotation, which spreads
// each channel over all of them.
#pragma once

#include <cmath>

#include "attention/lane_reduce.cuh"
#include "attention/quantize/codes.cuh"
#include "hw/hw.cuh"

namespace tilesieve::attn::eight_bit {

template <int kLanes, int kParts>
TS_DEVICE float largest_magnitude(const hw::Array<Four, kParts>& parts) {
  float largest = 0;
  TS_UNROLL
  for (int i = 0; i < 4 * kParts; ++i) largest = hw::max(largest, fabsf(parts[i / 4][i % 4]));
  return max_over<kLanes>(largest);
}

// Any bits of a channel's number may pick the lane, and the others the element: the matrix treats
// all bits alike. It grows a product of two rows by their width.
template <int kLanes, int kParts>
TS_DEVICE void rotate(hw::Array<Four, kParts>& parts, int lane) {
  TS_UNROLL
  for (int bit = 1; bit < 4 * kParts; bit *= 2) {
    TS_UNROLL
    for (int low = 0; low < 4 * kParts; ++low) {
      if ((low & bit) != 0) continue;
      const int high = low | bit;
      const float first = parts[low / 4][low % 4];
      const float second = parts[high / 4][high % 4];
      parts[low / 4][low % 4] = first + second;
      parts[high / 4][high % 4] = first - second;
    }
  }
  TS_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) {
    const float sign = (lane & bit) != 0 ? -1.F : 1.F;
    TS_UNROLL
    for (int i = 0; i < 4 * kParts; ++i) {
      const float own = parts[i / 4][i % 4];
      parts[i / 4][i % 4] = hw::fma(own, sign, hw::shuffle_xor(own, bit));
    }
  }
}

}  // namespace tilesieve::attn::eight_bit
