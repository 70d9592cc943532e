#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/ptx/jitter.cuh"

namespace tilesieve::hw::detail {

// With TILESIEVE_WATCHDOG, a wait of some seconds traps instead of hanging. It must not print or
// assert: a call makes the compiler serialise wgmma, which hides races.
template <class Condition>
TS_DEVICE void spin_until(Condition done) {
#ifdef TILESIEVE_WATCHDOG
  constexpr std::uint32_t kPatience = 3'000'000'000;  // cycles
  if (done()) return jitter();
  const auto start = static_cast<std::uint32_t>(clock());
  while (!done()) {
    if (static_cast<std::uint32_t>(clock()) - start > kPatience) __trap();
  }
#else
  while (!done()) {
  }
#endif
  jitter();
}

}  // namespace tilesieve::hw::detail
