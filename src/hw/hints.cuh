// Calls that the simulator needs no model of.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

// Starts the bytes at `address` on their way into L2.
TS_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifndef TILESIEVE_SIM
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Says that what `region` of shared memory holds so far may be read, but affects no result. The
// simulator fills it with NaN. By all the block's `threads`, before a barrier.
template <class Region>
TS_DEVICE void disregard([[maybe_unused]] Region& region, [[maybe_unused]] int threads) {
#ifdef TILESIEVE_SIM
  using Chunk = Vector<std::uint32_t, 4>;
  constexpr int kChunk = sizeof(Chunk);
  for (int at = thread_index() * kChunk; at < static_cast<int>(sizeof(Region));
       at += threads * kChunk) {
    store_shared(address_of(region) + at, Chunk{~0U, ~0U, ~0U, ~0U});
  }
  fence_async_shared();
#endif
}

// Of an 8 x 8 matrix of 16-bit elements, whose rows are the words of a warp's quads.
TS_DEVICE std::uint32_t transposed(std::uint32_t word) {
#ifdef TILESIEVE_SIM
  const int lane = lane_index();
  const int source = lane % 4 * 8 + lane / 8;
  return permute_bytes(shuffle(word, source), shuffle(word, source + 4),
                       lane / 4 % 2 == 0 ? 0x5410 : 0x7632);
#else
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
#endif
}

}  // namespace tilesieve::hw
