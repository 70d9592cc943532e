// The simulator's library, which is loaded on first use and stays loaded.
#pragma once

namespace tilesieve {

// Whether the library is installed, without loading it.
bool has_sim_library();

// The address of one of its `extern "C"` exports. Throws if the library or the name is missing.
void* sim_symbol(const char* name);

}  // namespace tilesieve
