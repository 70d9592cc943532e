#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::hw::detail {

// With TILESIEVE_JITTER, one wait in eight ends in a sleep of up to 4 microseconds, the time of
// several tiles, so that any role may fall behind or run ahead. It has no branch and no call, which
// might make the compiler serialise wgmma.
TS_DEVICE void jitter() {
#ifdef TILESIEVE_JITTER
  const std::uint32_t dice = (static_cast<std::uint32_t>(clock()) + threadIdx.x / 32) * 0x9e3779b1U;
  asm volatile("{ .reg .pred p; setp.lt.u32 p, %0, 4096; @p nanosleep.u32 %0; }" ::"r"(dice >> 17));
#endif
}

}  // namespace tilesieve::hw::detail
