// cp.async: a thread copies from global to shared memory, past its registers and without waiting.
#pragma once

#include "hw/ptx/jitter.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {

// Copies 16 aligned bytes. Unless `exists`, it writes zeros and does not read `from`.
TS_DEVICE void copy_async(SharedAddress to, const void* from, bool exists = true, Site = {}) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(to.offset),
      "l"(from), "r"(static_cast<int>(exists))
      : "memory");
}

// Makes a group of this thread's copies since its last commit, even if there are none.
TS_DEVICE void commit_copies(Site = {}) { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest kPending. Other threads may read the bytes
// only after a barrier that follows this.
template <int kPending>
TS_DEVICE void wait_copies(Site = {}) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  detail::jitter();
}

}  // namespace tilesieve::hw
