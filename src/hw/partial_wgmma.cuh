// Products into a part of an accumulator.
#pragma once

#include "hw/hw.cuh"

namespace tilesieve::hw {

// wgmma on the kColumns columns of `d` from kFirst. 72 and 136 are whole panels and eight more.
// ptxas serialises a kernel that cuts one accumulator in two different ways.
template <int kFirst, int kColumns, int kAll, class Element, Major kMajorB>
TS_DEVICE void wgmma_on(Accumulator<kAll>& d, const Fragment<Element>& a,
                        SharedOperand<Element, kMajorB> b, bool accumulate,
                        [[maybe_unused]] Site site = {}) {
  static_assert(kColumns <= 256 && kFirst % 8 == 0 && kFirst + kColumns <= kAll);
#ifdef TILESIEVE_SIM
  d.guard.lend(site);
  a.guard.lend(site);
  sim::issue_wgmma(d.registers + kFirst / 2, kColumns,
                   {&sim::format_of<Element>(), Major::kK, 0, a.registers}, sim::erase(b),
                   accumulate, site);
#else
  using Types = detail::Spelled<detail::kShapeAndTypes<Element> >;
  using Tail = detail::Spelled<detail::kTransposes<kMajorB> >;
  auto& part = reinterpret_cast<float (&)[kColumns / 2]>(d.registers[kFirst / 2]);
  if constexpr (kColumns != 72 && kColumns != 136) {
    detail::Wgmma<kColumns>::template issue<Types, Tail>(part, a.registers, b.descriptor,
                                                         accumulate);
  } else if constexpr (kColumns == 136) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %68, 0;"
        " wgmma.mma_async.sync.aligned.m64n136%69 {" TS_REGISTERS_128
        ", %64, %65, %66, %67}, {%72, %73, %74, %75}, %70, p, 1, 1%71; }"
        : TS_OPERANDS_128("+f", part), TS_FOUR("+f", part, 64)
        : "r"(static_cast<int>(accumulate)), "C"(Types::kValue), "l"(b.descriptor),
          "C"(Tail::kValue), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %36, 0;"
        " wgmma.mma_async.sync.aligned.m64n72%37 {" TS_REGISTERS_64
        ", %32, %33, %34, %35}, {%40, %41, %42, %43}, %38, p, 1, 1%39; }"
        : TS_OPERANDS_64("+f", part), TS_FOUR("+f", part, 32)
        : "r"(static_cast<int>(accumulate)), "C"(Types::kValue), "l"(b.descriptor),
          "C"(Tail::kValue), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
#endif
}

}  // namespace tilesieve::hw
