#pragma once

#include "hw/hw.cuh"

namespace tilesieve::attn {

// Shared memory in which a block combines a number of each thread, once and in a fixed order.
template <int kWarps>
class BlockReduction {
 public:
  static constexpr int kThreads = kWarps * hw::kWarpSize;

  template <class Combine>
  TS_DEVICE void store(float* result, float value, Combine combine) {
    TS_UNROLL
    for (int span = 1; span < hw::kWarpSize; span *= 2)
      value = combine(value, hw::shuffle_xor(value, span));
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(of_warps_[warp]), value);
    hw::sync_block();
    if (hw::thread_index() != 0) return;
    for (int other = 1; other < kWarps; ++other)
      value = combine(value, hw::load_shared<float>(hw::address_of(of_warps_[other])));
    hw::store_global(result, value);
  }

 private:
  hw::Shared<float> of_warps_[kWarps];
};

}  // namespace tilesieve::attn
