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

  // Points `operands` at the first stage of a block's work, and waits until that is filled.
  template <class Operands>
  TS_DEVICE void take_first(Operands& operands, hw::Site site = {}) {
    hw::stamp(hw::Stage::kWaitForOperands);
    take_current(operands, site);
  }

  // The same for the next stage, if there is one. Else it looks again at the last, which must still
  // be held: without a branch, the wait can overlap the arithmetic before it.
  template <class Operands>
  TS_DEVICE void take_next(Operands& operands, bool exists = true, hw::Site site = {}) {
    if (exists) hw::stamp(hw::Stage::kWaitForOperands);
    this->advance(exists ? 1 : 0);
    take_current(operands, site);
  }

  using Cursor::release;

  // After a work's last stage.
  TS_DEVICE void finish() { this->advance(); }

 private:
  template <class Operands>
  TS_DEVICE void take_current(Operands& operands, hw::Site site) {
    operands.point_at(this->stage());
    hw::wait(this->filled(), this->lap(), site);
  }
};

}  // namespace tilesieve::gemm::sm90
