// Accesses through ordinary pointers, whose memory is known only by their address.
#pragma once

#include <cstdint>

#include "hw/sim/accessor.hpp"

namespace tilesieve::hw::sim {

struct PlainAccess {
  const void* address;
  int bytes;
  Effect effect;
  Site site;
  bool is_volatile = false;
  bool is_struct = false;  // of unknown alignment, and perhaps with padding
};

// Checks an access that is about to happen. It may let other threads run first.
void check_plain(Thread& thread, const PlainAccess& access);

// Follows an atomic that was checked: it passes on what the thread has fenced.
void finish_atomic(Thread& thread, const void* address, bool changed);

// Checks the access if it lies in or near shared memory, and says whether it does.
bool check_if_shared(Thread& thread, Accessor& accessor, const PlainAccess& access, SharedOp op);

}  // namespace tilesieve::hw::sim
