#pragma once

#include "attention/fragments.cuh"
#include "hw/hw.cuh"

namespace tilesieve::attn::sm80 {

// Shared memory in which kParts warps, kApart warps from one another, add up two accumulators.
template <int kColumns, int kApart, int kParts>
class SplitSums {
 public:
  using Sums = hw::Accumulator<kColumns>;

  // By the whole block, which must meet again before the next call. All parts get the same bits.
  TS_DEVICE void complete(int warp, Sums& first, Sums& second) {
    store(warp, 0, first);
    store(warp, 1, second);
    hw::sync_block();
    first = total(warp % kApart, 0);
    second = total(warp % kApart, 1);
  }

 private:
  static constexpr int kQuads = Sums::kSize / 4;

  [[nodiscard]] TS_DEVICE hw::SharedAddress at(int warp, int which, int quad) const {
    return hw::address_of(quads_[warp][which][quad][hw::lane_index()]);
  }

  TS_DEVICE void store(int warp, int which, const Sums& sums) {
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; i += 4)
      hw::store_shared(at(warp, which, i / 4),
                       Quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  [[nodiscard]] TS_DEVICE Sums total(int first_warp, int which) const {
    Sums sums{};
    TS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      TS_UNROLL
      for (int i = 0; i < Sums::kSize; i += 4) {
        const auto quad = hw::load_shared<Quad>(at(first_warp + part * kApart, which, i / 4));
        TS_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j] += quad[j];
      }
    }
    return sums;
  }

  hw::Shared<Quad> quads_[kApart * kParts][2][kQuads][hw::kWarpSize];
};

}  // namespace tilesieve::attn::sm80
