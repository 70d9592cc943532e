// A mask built from offsets or nodes on a GPU keeps the verdict on them beside its values, and
// hands it on to every mask made from it, so that a call with any of them can give NaN. Other masks
// have none. Queues are on the current device.
#pragma once

#include "core/device.hpp"
#include "mask/offsets_check.hpp"
#include "mask/state.hpp"

namespace tilesieve::mask {

// `made` is on a GPU.
template <class Check>
void judge([[maybe_unused]] const Check& check, State& made, const Queue& queue) {
  [[maybe_unused]] const VerdictInUse to = made.write_verdict(queue);
  if constexpr (kHasCuda) judge_on_gpu(check, to.address, queue.stream);
}

// `made` was computed from `a` and `b`, which may be one mask.
void inherit_verdict(const State& a, const State& b, State& made, const Queue& queue);

// For the way to the host, which waits in any case.
void require_good_verdict(const State& state, const Queue& queue);

}  // namespace tilesieve::mask
