// A mask built from offsets on a GPU keeps the verdict on them beside its values, and hands it on
// to every mask made from it, so that a call with any of them can give NaN. Other masks have none.
// Queues are on the current device.
#pragma once

#include "mask/offsets_check.hpp"
#include "mask/state.hpp"

namespace tilesieve::mask {

// `made` is on a GPU.
void judge(const OffsetsCheck& check, State& made, const Queue& queue);

// `made` was computed from `a` and `b`, which may be one mask.
void inherit_verdict(const State& a, const State& b, State& made, const Queue& queue);

// For the way to the host, which waits in any case.
void require_good_verdict(const State& state, const Queue& queue);

}  // namespace tilesieve::mask
