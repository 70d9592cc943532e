#pragma once

#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

void await_copies(int pending, Site site);

}  // namespace sim

void copy_async(SharedAddress to, const void* from, bool exists = true, Site site = {});
void commit_copies(Site site = {});

template <int kPending>
void wait_copies(Site site = {}) {
  sim::await_copies(kPending, site);
}

}  // namespace tilesieve::hw
