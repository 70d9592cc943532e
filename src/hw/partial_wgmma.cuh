// Products into a part of an accumulator.
#pragma once

#include "hw/hw.cuh"

namespace tilesieve::hw {

// wgmma on the kColumns columns of `d` from kFirst.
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
  detail::Wgmma<kColumns>::template issue<Types, Tail>(part, a.registers, b.descriptor, accumulate);
#endif
}

}  // namespace tilesieve::hw
