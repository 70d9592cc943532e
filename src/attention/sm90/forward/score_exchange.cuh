// Two warpgroups that share their rows each sum half of the channels of Q K^T. This adds the
// halves.
#pragma once

#include "attention/sm90/epilogue.cuh"

namespace tilesieve::attn::sm90 {

// The halves pass through the epilogue's staging. A warp keeps the buffer that it has just read, so
// one barrier a step is enough.
class ScoreExchange {
 public:
  TS_DEVICE explicit ScoreExchange(int warp) : buffer_(warp) {}

  // The staging that is the warp's own until the next exchange.
  [[nodiscard]] TS_DEVICE int buffer() const { return buffer_; }

  // Both warps get the same bits.
  template <int kKeys, class Staging>
  TS_DEVICE void add_halves(hw::Accumulator<kKeys>& scores, Staging& staging) {
    using Four = hw::Vector<float, 4>;
    static_assert(kWarpRows * kKeys * sizeof(float) <= sizeof staging[0]);
    const auto at = [&](int element) {
      return staging[buffer_][0].panel(0) +
             (element / 4 * hw::kWarpSize + hw::lane_index()) * int{sizeof(Four)};
    };
    await_sent_rows();
    hw::sync_warp();
    TS_UNROLL
    for (int i = 0; i < scores.kSize; i += 4)
      hw::store_shared(at(i), Four{scores[i], scores[i + 1], scores[i + 2], scores[i + 3]});
    hw::named_barrier_sync(1 + buffer_ % hw::kWarpsPerWarpgroup, 2 * hw::kWarpSize);
    buffer_ ^= hw::kWarpsPerWarpgroup;
    TS_UNROLL
    for (int i = 0; i < scores.kSize; i += 4) {
      const auto other = hw::load_shared<Four>(at(i));
      TS_UNROLL
      for (int j = 0; j < 4; ++j) scores[i + j] += other[j];
    }
  }

 private:
  int buffer_;
};

}  // namespace tilesieve::attn::sm90
