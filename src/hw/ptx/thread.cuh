// Who a thread is, and what the threads of a warp do together. All 32 lanes join every warp call.
#pragma once

#include <cstdint>

#include "hw/types.hpp"

namespace tilesieve::hw {

inline constexpr std::uint32_t kAllLanes = ~0U;

TS_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TS_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TS_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
TS_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// T is a 32-bit number.
template <class T>
TS_DEVICE T shuffle(T value, int source_lane, Site = {}) {
  return __shfl_sync(kAllLanes, value, source_lane);
}

template <class T>
TS_DEVICE T shuffle_xor(T value, int lane_mask, Site = {}) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

// Returns `value`, which all lanes agree on. Knowing that, the compiler uses uniform registers.
template <class T>
TS_DEVICE T uniform(T value, Site = {}) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Masked after the shuffle, so that the compiler knows its range.
TS_DEVICE int warp_index() { return uniform(thread_index() / kWarpSize) & 31; }

TS_DEVICE std::uint32_t ballot(bool vote, Site = {}) { return __ballot_sync(kAllLanes, vote); }
TS_DEVICE bool warp_any(bool vote, Site = {}) { return __any_sync(kAllLanes, vote) != 0; }
TS_DEVICE int warp_min(int value, Site = {}) { return __reduce_min_sync(kAllLanes, value); }
TS_DEVICE int warp_max(int value, Site = {}) { return __reduce_max_sync(kAllLanes, value); }
TS_DEVICE int warp_sum(int value, Site = {}) { return __reduce_add_sync(kAllLanes, value); }

// True in one lane of the warp, the same one every time.
TS_DEVICE bool elect_one(Site = {}) {
  std::uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A whole warpgroup gives registers to the block's pool, or waits for more from it.
template <int kRegisters>
TS_DEVICE void shrink_registers(Site = {}) {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TS_DEVICE void grow_registers(Site = {}) {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from turning the enclosing branch into selects, which would run both sides.
TS_DEVICE void keep_branch() { asm volatile(""); }

}  // namespace tilesieve::hw
