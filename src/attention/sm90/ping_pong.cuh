#pragma once

#include "hw/hw.cuh"

namespace tilesieve::attn::sm90 {

// The warpgroups issue their products in rotation, so that one's arithmetic runs while the tensor
// cores work for another. Named barrier 1 + g is warpgroup g's turn.
template <int kGroups>
class PingPong {
 public:
  TS_DEVICE explicit PingPong(int group, hw::Site site = {}) : group_(group) {
    if (group == kGroups - 1) pass(site);
  }
  TS_DEVICE void take(hw::Site site = {}) const {
    if constexpr (kGroups > 1) hw::named_barrier_sync(1 + group_, kPair, site);
  }
  TS_DEVICE void pass(hw::Site site = {}) const {
    if constexpr (kGroups > 1) hw::named_barrier_arrive(1 + (group_ + 1) % kGroups, kPair, site);
  }

 private:
  static constexpr int kPair = 2 * hw::kWarpgroupSize;
  int group_;
};

}  // namespace tilesieve::attn::sm90
