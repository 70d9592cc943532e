// The functions that instrumented code calls. They take the place of the sanitizers' run times.
#pragma once

#include "hw/sim/machine.hpp"

namespace tilesieve::hw::sim {

// Throws unless the kernel was compiled with the options in instrument.flags.
void require_instrumented(const Grid& grid);

}  // namespace tilesieve::hw::sim
