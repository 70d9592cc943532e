#pragma once

#include <cstdint>

#include "hw/sim/seam/tma.hpp"
#include "hw/types.hpp"

namespace tilesieve::hw {

template <class SharedMemory>
SharedMemory& with_address_in_register(SharedMemory& shared) {
  return shared;
}

int cluster_rank();
void sync_cluster(Site site = {});
void arrive_at(int rank, Barrier& barrier, Site site = {});
Vector<float, 4> load_shared_at(int rank, SharedAddress address, Site site = {});
void store_shared_at(int rank, SharedAddress address, int word, Barrier& filled, Site site = {});
void store_shared_at(int rank, SharedAddress address, const Vector<float, 4>& values,
                     Barrier& filled, Site site = {});
void tma_multicast(SharedAddress to, const TensorMap& map, Coordinates<3> at, Barrier& filled,
                   std::uint16_t blocks, Eviction eviction, Site site = {});

void wait_for_previous_kernel(Site site = {});
inline void let_next_kernel_start() {}

}  // namespace tilesieve::hw
