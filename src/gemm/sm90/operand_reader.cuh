// A math warp's end of the ring of operands. It holds several stages at once, and waits for one
// while it still works on another.
#pragma once

#include "hw/cluster_ring.cuh"

namespace tilesieve::gemm::sm90 {

template <int kStages>
class OperandReader : hw::ClusterRingReader<kStages> {
  using Cursor = hw::ClusterRingReader<kStages>;

 public:
  // `writers` has a bit for the rank of each block that fills this block's stages.
  TS_DEVICE OperandReader(hw::Ring<kStages>& ring, unsigned writers) : Cursor(ring, writers) {}

  // Waits until the first stage of a block's work is filled, and returns it.
  TS_DEVICE int take_first(hw::Site site = {}) {
    hw::stamp(hw::Stage::kWaitForOperands);
    return wait(site);
  }

  // The same for the next stage, if there is one. Else it looks again at the last, which must still
  // be held: without a branch, the wait can overlap the arithmetic before it.
  TS_DEVICE int take_next(bool exists = true, hw::Site site = {}) {
    if (exists) hw::stamp(hw::Stage::kWaitForOperands);
    this->advance(exists ? 1 : 0);
    return wait(site);
  }

  using Cursor::release;

  // After a work's last stage.
  TS_DEVICE void finish() { this->advance(); }

 private:
  TS_DEVICE int wait(hw::Site site) {
    hw::wait(this->filled(), this->lap(), site);
    return this->stage();
  }
};

}  // namespace tilesieve::gemm::sm90
