// Two instructions that the simulator needs no model of.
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
