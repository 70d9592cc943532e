// What reaches beyond a block: the other blocks of its cluster, and the stream's other kernels.
// A block must not end while another may still touch its shared memory or its barriers.
#pragma once

#include <cstdint>

#include "hw/ptx/memory.cuh"
#include "hw/ptx/thread.cuh"
#include "hw/ptx/tma.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace detail {

TS_DEVICE std::uint32_t address_in_block(int rank, SharedAddress address) {
  std::uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address.offset), "r"(rank));
  return mapped;
}

}  // namespace detail

// The block's index modulo the cluster's size.
TS_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns `shared` itself. In a cluster its address comes from a slow special register, which the
// compiler would otherwise read again in every turn of a loop. Joined by the whole warp.
template <class SharedMemory>
TS_DEVICE SharedMemory& with_address_in_register(SharedMemory& shared) {
  const std::uint32_t offset = uniform(address_of(shared).offset);
  return *static_cast<SharedMemory*>(__cvta_shared_to_generic(offset));
}

// Joined by every thread of the cluster. It orders shared memory and new barriers, but not global
// memory, which would take a far slower fence.
TS_DEVICE void sync_cluster(Site = {}) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// Arrives on block `rank`'s copy of `barrier`: says that this thread has finished reading.
TS_DEVICE void arrive_at(int rank, Barrier& barrier, Site = {}) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                   detail::address_in_block(rank, address_of(barrier)))
               : "memory");
}

// Reads what block `rank` holds at `address`.
TS_DEVICE Vector<float, 4> load_shared_at(int rank, SharedAddress address, Site = {}) {
  Vector<float, 4> values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(detail::address_in_block(rank, address))
               : "memory");
  return values;
}

// Writes to block `rank`'s `address`, and counts the bytes on that block's copy of `filled`.
TS_DEVICE void store_shared_at(int rank, SharedAddress address, int word, Barrier& filled,
                               Site = {}) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          detail::address_in_block(rank, address)),
      "r"(word), "r"(detail::address_in_block(rank, address_of(filled)))
      : "memory");
}

TS_DEVICE void store_shared_at(int rank, SharedAddress address, const Vector<float, 4>& values,
                               Barrier& filled, Site = {}) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(detail::address_in_block(rank, address)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(detail::address_in_block(rank, address_of(filled)))
      : "memory");
}

// One read fills `to`, and counts its bytes on `filled`, in each block whose rank is a bit of
// `blocks`. They may land before that block has announced them.
TS_DEVICE void tma_multicast(SharedAddress to, const TensorMap& map, Coordinates<3> at,
                             Barrier& filled, std::uint16_t blocks, Eviction eviction, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to.offset),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(address_of(filled).offset), "h"(blocks),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// In a kernel that starts early, every access to global memory but a prefetch comes after this.
// A kernel that is compiled for cards before Hopper must not start early; there this does nothing.
TS_DEVICE void wait_for_previous_kernel(Site = {}) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once a thread of every block has called this, a next kernel that starts early may do so.
TS_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace tilesieve::hw
