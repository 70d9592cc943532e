// The groups that are other names for a block and for part of a warp.
#pragma once

#include "cuda_runtime.h"

namespace cooperative_groups {

struct thread_block {
  static void sync() { __syncthreads(); }
  static unsigned thread_rank() { return tilesieve::hw::thread_index(); }
  static unsigned num_threads() { return blockDim.count(); }
  static unsigned size() { return num_threads(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

template <unsigned kLanes, class Parent = void>
class thread_block_tile {
  static_assert(kLanes <= warpSize, "a tile of several warps is not modelled");

 public:
  static void sync() { __syncwarp(mask()); }
  static unsigned thread_rank() { return thread_block::thread_rank() % kLanes; }
  static constexpr unsigned num_threads() { return kLanes; }
  static constexpr unsigned size() { return kLanes; }
  static unsigned meta_group_rank() { return thread_block::thread_rank() / kLanes; }
  static unsigned meta_group_size() { return (thread_block::size() + kLanes - 1) / kLanes; }

  static auto shfl(auto value, int source) { return __shfl_sync(mask(), value, source, kLanes); }
  static auto shfl_up(auto value, int by) { return __shfl_up_sync(mask(), value, by, kLanes); }
  static auto shfl_down(auto value, int by) { return __shfl_down_sync(mask(), value, by, kLanes); }
  static auto shfl_xor(auto value, int bits) {
    return __shfl_xor_sync(mask(), value, bits, kLanes);
  }
  static int any(int vote) { return __any_sync(mask(), vote); }
  static int all(int vote) { return __all_sync(mask(), vote); }
  static unsigned ballot(int vote) { return __ballot_sync(mask(), vote) >> first_lane(); }

 private:
  static unsigned first_lane() { return tilesieve::hw::lane_index() / kLanes * kLanes; }
  static unsigned mask() { return ~0U >> (warpSize - kLanes) << first_lane(); }
};

inline thread_block this_thread_block() { return {}; }

template <unsigned kLanes>
thread_block_tile<kLanes> tiled_partition(const thread_block&) {
  return {};
}

void sync(const auto& group) { group.sync(); }

}  // namespace cooperative_groups
