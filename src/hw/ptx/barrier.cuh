// Barriers within a block.
#pragma once

#include <cstdint>

#include "hw/ptx/jitter.cuh"
#include "hw/ptx/memory.cuh"
#include "hw/ptx/watchdog.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace detail {

TS_DEVICE bool has_ended(Barrier& barrier, int parity) {
  std::uint32_t ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(address_of(barrier).offset), "r"(parity)
      : "memory");
  return ended != 0;
}

}  // namespace detail

TS_DEVICE void sync_warp(Site = {}) { __syncwarp(); }
TS_DEVICE void sync_block(Site = {}) { __syncthreads(); }

// Named barriers 1 to 15, joined by whole warps. `threads` counts those that wait and those that
// only arrive.
TS_DEVICE void named_barrier_sync(int id, int threads, Site = {}) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  detail::jitter();
}

TS_DEVICE void named_barrier_arrive(int id, int threads, Site = {}) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A phase ends after `arrivals` arrivals and all the bytes that they announced. One thread
// initialises, then calls fence_barrier_init, before a sync_block.
TS_DEVICE void init_barrier(Barrier& barrier, int arrivals, Site = {}) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(barrier).offset),
               "r"(arrivals)
               : "memory");
}

// Lets the simulator's reports speak of a ring's stages and iterations.
TS_DEVICE void name_barrier(Barrier&, const char* /*name*/, int /*stage*/, int /*stages*/) {}

TS_DEVICE void fence_barrier_init(Site = {}) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Releases this thread's earlier accesses to whoever waits for the phase.
TS_DEVICE void arrive(Barrier& barrier, Site = {}) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(barrier).offset)
               : "memory");
}

TS_DEVICE void arrive_expecting(Barrier& barrier, int bytes, Site = {}) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(barrier).offset),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the phase with this parity. A new barrier is in phase 0, and lets parity 1
// pass at once.
TS_DEVICE void wait(Barrier& barrier, int parity, Site = {}) {
  detail::spin_until([&] { return detail::has_ended(barrier, parity); });
}

// Stands between an ordinary access to shared memory and a later one by wgmma or TMA, unless both
// only read: in each accessing thread before its barrier, or in the issuing thread after it. Loads
// count: under load from wgmma, an arrival can overtake them by more than the time of a copy.
TS_DEVICE void fence_async_shared(Site = {}) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's ordinary accesses to global memory, such as a flag, with its TMA accesses.
TS_DEVICE void fence_async_global(Site = {}) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace tilesieve::hw
