// The simulated tensor cores sum a chain of integer products in fp32, which is exact up to a depth
// of 1,024.
#pragma once

#include <cstdint>

#include "hw/sim/seam/wgmma.hpp"

namespace tilesieve::hw {
namespace sim {

template <>
const Format& format_of<std::int8_t>();

}  // namespace sim

inline void wgmma(Accumulator<128, int>& d, const Fragment<std::int8_t>& a,
                  SharedOperand<std::int8_t, Major::kK> b, bool accumulate, Site site = {}) {
  d.guard.lend(site);
  a.guard.lend(site);
  sim::issue_wgmma(d.registers, 128, {&sim::format_of<std::int8_t>(), Major::kK, 0, a.registers},
                   sim::erase(b), accumulate, site);
}

inline void wgmma(Accumulator<64, int>& d, SharedOperand<std::int8_t, Major::kK> a,
                  SharedOperand<std::int8_t, Major::kK> b, bool accumulate, Site site = {}) {
  d.guard.lend(site);
  sim::issue_wgmma(d.registers, 64, sim::erase(a), sim::erase(b), accumulate, site);
}

template <int kColumns>
void wgmma_as_bits(Accumulator<kColumns, int>& d, SharedOperand<BFloat16, Major::kK> a,
                   SharedOperand<BFloat16, Major::kK> b, Site site = {}) {
  d.guard.lend(site);
  sim::issue_wgmma(d.registers, kColumns, sim::erase(a), sim::erase(b), false, site);
}

}  // namespace tilesieve::hw
