// Sums and maxima over groups of kLanes neighbouring lanes. Each lane gets its group's result.
#pragma once

#include "hw/hw.cuh"

namespace tilesieve::attn {

template <int kLanes>
TS_DEVICE float sum_over(float value) {
  TS_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) value += hw::shuffle_xor(value, bit);
  return value;
}

template <int kLanes>
TS_DEVICE float max_over(float value) {
  TS_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) value = hw::max(value, hw::shuffle_xor(value, bit));
  return value;
}

}  // namespace tilesieve::attn
