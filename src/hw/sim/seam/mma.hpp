#pragma once

#include <cstdint>

#include "hw/sim/seam/wgmma.hpp"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

// One lane's four words of an operand that is 32 bytes deep.
struct HeldOperand {
  const Format& format;
  const std::uint32_t* words;
};

// `d` are the lane's eight elements of a 16 x 16 result.
void execute_mma(float* d, HeldOperand a, HeldOperand b, Site site);

}  // namespace sim

template <int kColumns, class Element>
void mma(Accumulator<kColumns>& d, int first_column, const Fragment<Element>& a,
         const Array<std::uint32_t, 4>& b, Site site = {}) {
  const sim::Format& format = sim::format_of<Element>();
  sim::execute_mma(&d[{first_column / 2, site}], {format, a.registers}, {format, b.values}, site);
}

}  // namespace tilesieve::hw
