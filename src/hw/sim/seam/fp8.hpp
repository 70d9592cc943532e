// The simulated tensor cores sum FP8 products in full fp32; the real ones keep fewer bits.
#pragma once

#include <cstdint>

#include "core/float8.hpp"
#include "hw/sim/seam/mma.hpp"
#include "hw/sim/seam/wgmma.hpp"

namespace tilesieve::hw {
namespace sim {

template <>
const Format& format_of<Float8E4M3>();
template <>
const Format& format_of<Float8E5M2>();

}  // namespace sim

template <class FormatA, class FormatB, int kColumns>
void wgmma_fp8(Accumulator<kColumns>& d, SharedOperand<std::uint8_t, Major::kK> a,
               SharedOperand<std::uint8_t, Major::kK> b, bool accumulate, Site site = {}) {
  d.guard.lend(site);
  sim::issue_wgmma(d.registers, kColumns, {&sim::format_of<FormatA>(), Major::kK, a.descriptor},
                   {&sim::format_of<FormatB>(), Major::kK, b.descriptor}, accumulate, site);
}

template <class FormatA, class FormatB, int kColumns>
void wgmma_fp8(Accumulator<kColumns>& d, const Fragment<std::uint8_t>& a,
               SharedOperand<std::uint8_t, Major::kK> b, bool accumulate, Site site = {}) {
  d.guard.lend(site);
  a.guard.lend(site);
  sim::issue_wgmma(d.registers, kColumns, {&sim::format_of<FormatA>(), Major::kK, 0, a.registers},
                   {&sim::format_of<FormatB>(), Major::kK, b.descriptor}, accumulate, site);
}

template <class FormatA, class FormatB, int kColumns>
void mma_fp8(Accumulator<kColumns>& d, int first_column, const Array<std::uint32_t, 4>& a,
             const Array<std::uint32_t, 4>& b, Site site = {}) {
  sim::execute_mma(&d[{first_column / 2, site}], {sim::format_of<FormatA>(), a.values},
                   {sim::format_of<FormatB>(), b.values}, site);
}

template <class Format>
std::uint16_t pack_fp8(float low, float high) {
  return to_float8<Format>(low).bits | to_float8<Format>(high).bits << 8;
}

inline std::uint32_t unpack_e4m3(std::uint16_t pair) {
  const auto widen = [](int bits) -> std::uint32_t {
    return from_float<Float16>(to_float(Float8E4M3{static_cast<std::uint8_t>(bits)})).bits;
  };
  return widen(pair) | widen(pair >> 8) << 16;
}

}  // namespace tilesieve::hw
