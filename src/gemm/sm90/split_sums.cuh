// How two wide blocks that split K add their sums. Each finishes the rows of one math warpgroup,
// and its other warpgroup sends its sums across. They land in the operands' stages, so such a block
// has only one tile.
#pragma once

#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class SplitSums {
 public:
  using Sums = hw::Accumulator<Config::kChannels>;

  TS_DEVICE void init() {
    hw::init_barrier(stages_free_, Config::kMathWarps);
    for (hw::Barrier& landed : landed_) hw::init_barrier(landed, 1);
    hw::fence_barrier_init();
  }

  // By each math warp, after its last step. Returns whether `sums` are now the whole product's.
  TS_DEVICE bool merge(Sums& sums, const Operands<Config>* stages, int warp) {
    const int other = hw::cluster_rank() ^ 1;
    const int slot = warp % hw::kWarpsPerWarpgroup;
    const hw::SharedAddress first =
        hw::address_of(stages[0]) + slot * kWarpBytes + hw::lane_index() * kQuadBytes;
    if (hw::elect_one()) hw::arrive_at(other, stages_free_);

    if (warp / hw::kWarpsPerWarpgroup == other) {
      hw::stamp(hw::Stage::kWaitForReaders);
      hw::wait(stages_free_, 0);
      hw::stamp(hw::Stage::kStore);
      TS_UNROLL
      for (int i = 0; i < Sums::kSize; i += 4) {
        hw::store_shared_at(other, first + i / 4 * kRowBytes,
                            Quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}, landed_[slot]);
      }
      return false;
    }

    if (hw::elect_one()) hw::arrive_expecting(landed_[slot], kWarpBytes);
    hw::stamp(hw::Stage::kWaitForOperands);
    hw::wait(landed_[slot], 0);
    hw::stamp(hw::Stage::kAdd);
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; i += 4) {
      const auto part = hw::load_shared<Quad>(first + i / 4 * kRowBytes);
      TS_UNROLL
      for (int j = 0; j < 4; ++j) sums[i + j] += part[j];
    }
    return true;
  }

 private:
  static constexpr int kQuadBytes = sizeof(Quad);
  static constexpr int kRowBytes = hw::kWarpSize * kQuadBytes;  // a quad of each lane
  static constexpr int kWarpBytes = Sums::kSize / 4 * kRowBytes;
  static_assert(Config::kMathWarps == kMostWideSplits * hw::kWarpsPerWarpgroup);
  static_assert(hw::kWarpsPerWarpgroup * kWarpBytes <= Config::kStages * sizeof(Operands<Config>));

  hw::Barrier stages_free_;  // of the other block
  hw::Barrier landed_[hw::kWarpsPerWarpgroup];
};

}  // namespace tilesieve::gemm::sm90
