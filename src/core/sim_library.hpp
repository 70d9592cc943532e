// The simulator's library, which is loaded on first use and stays loaded.
#pragma once

#include <string_view>

namespace tilesieve {

// Whether the library is installed, without loading it.
bool has_sim_library();

// The address of one of its `extern "C"` exports. Throws if the library or the name is missing.
void* sim_symbol(const char* name);

// Refuses a problem that would take the simulator more than a few minutes. A tile is 128 x 128
// scores, or 128 x 128 x 128 of a matrix product; `problem` names the sizes that were given.
void require_simulable(double tiles, std::string_view problem);

}  // namespace tilesieve
