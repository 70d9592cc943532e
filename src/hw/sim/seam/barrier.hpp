#pragma once

#include "hw/types.hpp"

namespace tilesieve::hw {

void sync_warp(Site site = {});
void sync_block(Site site = {});
void named_barrier_sync(int id, int threads, Site site = {});
void named_barrier_arrive(int id, int threads, Site site = {});

void init_barrier(Barrier& barrier, int arrivals, Site site = {});
void name_barrier(Barrier& barrier, const char* name, int stage, int stages);
void fence_barrier_init(Site site = {});
void arrive(Barrier& barrier, Site site = {});
void arrive_expecting(Barrier& barrier, int bytes, Site site = {});
void wait(Barrier& barrier, int parity, Site site = {});

void fence_async_shared(Site site = {});
void fence_async_global(Site site = {});

}  // namespace tilesieve::hw
