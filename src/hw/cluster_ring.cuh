// The reading end of a ring whose stages are filled by several blocks of a cluster, by multicast.
// None may refill a stage until all that it writes to have read theirs, so each gets the release.
#pragma once

#include "hw/hw.cuh"
#include "hw/ring.cuh"
#include "hw/steering.cuh"

namespace tilesieve::hw {

template <int kDepth>
class ClusterRingReader : public RingCursor<kDepth> {
 public:
  // `writers` has a bit for the rank of each block that fills this block's stages. Joined by the
  // whole warp.
  TS_DEVICE ClusterRingReader(Ring<kDepth>& ring, unsigned writers)
      : RingCursor<kDepth>(ring),
        arrives_((writers >> lane_index() & 1) != 0),
        emptied_(arrives_ ? lane_index() : 0, ring.emptied) {}

  // Waits until the next stage is filled, and returns it. Several may be held at once.
  TS_DEVICE int take(Site site = {}) {
    wait(this->filled(), this->lap(), site);
    const int stage = this->stage();
    this->advance();
    return stage;
  }

  // One arrival at each writer for the whole warp, after the wgmma_wait that ends its reads.
  TS_DEVICE void release(int stage, Site site = {}) { emptied_.arrive_if(arrives_, stage, site); }

 private:
  bool arrives_;
  RemoteBarriers emptied_;
};

}  // namespace tilesieve::hw
