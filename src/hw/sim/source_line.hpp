// Sites that are known only by an address in the program's code.
#pragma once

#include "hw/types.hpp"

namespace tilesieve::hw::sim {

// The call that returns to `address`. Its line is looked up only if it is ever needed.
inline Site site_of_call(const void* address) {
  return {static_cast<const char*>(address) - 1, -1};
}

// For a function that instrumented code calls.
#define TS_CALLER ::tilesieve::hw::sim::site_of_call(__builtin_return_address(0))

// `site` as a file and a line. Inlined code of the system or the simulator counts as its caller's.
Site located(Site site);

bool on_one_line(Site a, Site b);

}  // namespace tilesieve::hw::sim
