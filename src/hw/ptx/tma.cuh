// The copy engine. One thread issues a copy, which then runs on its own.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "hw/ptx/memory.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {

// Lives in the kernel's parameters.
struct TensorMap {
  CUtensorMap encoded;
};

// Throws if the hardware cannot address the tensor.
TensorMap make_tensor_map(const TensorMapSpec& spec);

// Element coordinates of a box's corner, innermost first. kRank is the tensor map's.
template <int kRank>
using Coordinates = Array<int, kRank>;

TS_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Counts the whole box's bytes on `filled`, those outside the tensor too.
TS_DEVICE void tma_load(SharedAddress to, const TensorMap& map, Coordinates<4> at, Barrier& filled,
                        Eviction eviction = Eviction::kNormal, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to.offset),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(address_of(filled).offset),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

TS_DEVICE void tma_load(SharedAddress to, const TensorMap& map, Coordinates<3> at, Barrier& filled,
                        Eviction eviction, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to.offset),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(address_of(filled).offset),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

TS_DEVICE void tma_prefetch(const TensorMap& map, Coordinates<3> at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2])
               : "memory");
}

TS_DEVICE void tma_store(const TensorMap& map, Coordinates<3> at, SharedAddress from, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(from.offset)
      : "memory");
}

// A hint: starts bringing a box into L2.
TS_DEVICE void tma_prefetch(const TensorMap& map, Coordinates<4> at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

TS_DEVICE void tma_store(const TensorMap& map, Coordinates<4> at, SharedAddress from,
                         Eviction eviction = Eviction::kNormal, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(from.offset),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

TS_DEVICE void tma_load(SharedAddress to, const TensorMap& map, Coordinates<5> at, Barrier& filled,
                        Eviction eviction, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to.offset),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(address_of(filled).offset), "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

TS_DEVICE void tma_prefetch(const TensorMap& map, Coordinates<5> at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

TS_DEVICE void tma_store(const TensorMap& map, Coordinates<5> at, SharedAddress from,
                         Eviction eviction, Site = {}) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from.offset),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// Plain runs of bytes. Addresses and sizes are multiples of 16.
TS_DEVICE void bulk_load(SharedAddress to, const void* from, int bytes, Barrier& filled,
                         Site = {}) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to.offset),
      "l"(from), "r"(bytes), "r"(address_of(filled).offset)
      : "memory");
}

TS_DEVICE void bulk_store(void* to, SharedAddress from, int bytes, Site = {}) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(from.offset), "r"(bytes)
               : "memory");
}

TS_DEVICE void bulk_add(float* to, SharedAddress from, int bytes, Site = {}) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from.offset), "r"(bytes)
      : "memory");
}

// Closes a group of this thread's stores and additions.
TS_DEVICE void commit_stores(Site = {}) {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// All but the newest kPending groups have read their shared memory.
template <int kPending>
TS_DEVICE void wait_stores_read(Site = {}) {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// All but the newest kPending groups have reached global memory.
template <int kPending>
TS_DEVICE void wait_stores_done(Site = {}) {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tilesieve::hw
