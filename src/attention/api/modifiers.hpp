// The arguments that become score modifiers: their checks, and their way to an engine.
#pragma once

#include "attention/api/call.hpp"
#include "attention/api/staging.hpp"

namespace tilesieve::attn {

void check_modifiers(const Call& call);
void check_modifier_memory(const Call& call);

// For a call with rows.
ScoreModifiers lay_out_modifiers(const Call& call, Staging& staging);

}  // namespace tilesieve::attn
