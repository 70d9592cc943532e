// Ways to say simple things so that ptxas keeps them cheap in a main loop.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

// Moves an operand by `units` of 16 bytes. Its descriptor then stays in uniform registers of its
// own, where ptxas would otherwise build it afresh before each wgmma.
template <class Element, Major kMajor>
TS_DEVICE void move_by(SharedOperand<Element, kMajor>& operand, int units) {
#ifdef TILESIEVE_SIM
  operand.descriptor += units;
#else
  asm volatile(
      "{ .reg .b32 low, high; mov.b64 {low, high}, %0; add.s32 low, low, %1;"
      " mov.b64 %0, {low, high}; }"
      : "+l"(operand.descriptor)
      : "r"(units));
#endif
}

// Puts each of `sums` in the other register bank than the same element of a wgmma's accumulator, so
// that an fma of the two never reads one bank three times. Loads that never run tie them to quads
// of registers, in swapped pairs.
template <int kColumns>
TS_DEVICE void stagger_banks([[maybe_unused]] Accumulator<kColumns>& sums) {
#ifndef TILESIEVE_SIM
  int blocks;
  asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(blocks));
  if (blocks != 0) return;
  TS_UNROLL
  for (int i = 0; i < sums.kSize; i += 4) {
    asm volatile("ld.volatile.shared.v4.f32 {%1, %0, %3, %2}, [%4];"
                 : "=f"(sums[i]), "=f"(sums[i + 1]), "=f"(sums[i + 2]), "=f"(sums[i + 3])
                 : "r"(blocks));
  }
#endif
}

// Another block's copy of an array of barriers. Unlike arrive_at, it maps their address only once.
class RemoteBarriers {
 public:
#ifdef TILESIEVE_SIM
  RemoteBarriers(int rank, Barrier* barriers) : rank_(rank), barriers_(barriers) {}

  void arrive_if(bool wanted, int index, Site site = {}) const {
    if (wanted) arrive_at(rank_, barriers_[index], site);
  }

 private:
  int rank_;
  Barrier* barriers_;
#else
  // Joined by the whole warp. Without the shuffle, ptxas would map it again at each use.
  TS_DEVICE RemoteBarriers(int rank, Barrier* barriers)
      : first_(shuffle(detail::address_in_block(rank, address_of(barriers[0])), lane_index())) {}

  TS_DEVICE void arrive_if(bool wanted, int index, Site = {}) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            first_ + index * static_cast<int>(sizeof(Barrier))),
        "r"(static_cast<int>(wanted))
        : "memory");
  }

 private:
  std::uint32_t first_;
#endif
};

}  // namespace tilesieve::hw
