// What the host's side of a CUDA program needs of the device's.
#pragma once

#include "hw/sim/block.hpp"

namespace tilesieve::hw::sim::cuda {

// The thread has returned from its kernel: barriers and warp calls no longer wait for it.
void leave_kernel(Thread& thread);

}  // namespace tilesieve::hw::sim::cuda
