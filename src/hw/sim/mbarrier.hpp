// What the copy engine does to an mbarrier.
#pragma once

#include "hw/sim/machine.hpp"

namespace tilesieve::hw::sim {

// Throws unless `thread` can be sure that the barrier has been initialised.
MBarrier& find_barrier(Thread& thread, Block& block, Barrier& barrier, Site site);

void count_issued_bytes(Thread& thread, MBarrier& barrier, int bytes, Site site);
void count_landed_bytes(Machine& machine, MBarrier& barrier, int bytes);

}  // namespace tilesieve::hw::sim
