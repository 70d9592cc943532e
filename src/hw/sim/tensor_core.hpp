// The arithmetic of wgmma.
#pragma once

#include "hw/sim/block.hpp"

namespace tilesieve::hw::sim {

// Executes the uncommitted wgmmas of the 128 threads from `first`, as group `group`.
void execute_wgmmas(Thread* first, Epoch group);

}  // namespace tilesieve::hw::sim
