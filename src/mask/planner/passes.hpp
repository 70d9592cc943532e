#pragma once

#include "mask/planner/order.hpp"
#include "mask/planner/sequences.hpp"
#include "mask/planner/tiles.hpp"

namespace tilesieve::mask {

template <class Pass>
concept Phased = requires { Pass::kPhases; };

// Calls run(Pass{}) for each pass that the plan needs, in order.
template <class Run>
void for_each_pass(const Draft& draft, Run run) {
  if (draft.plan.has_cells()) {
    run(TrimCells{});
  } else {
    run(MeasureChunks{});
    if (draft.chunks > 1) run(FindSequences<false>{});
    run(FindSequences<true>{});
  }
  run(NumberTiles{});
  run(BoundKeyTiles{});
  static_assert(kMostLevels == 3);
  if (draft.levels >= 1) run(BoundSpans<1>{});
  if (draft.levels >= 2) run(BoundSpans<2>{});
  if (draft.levels >= 3) run(BoundSpans<3>{});
  run(SpanRowBlocks{});
  run(OrderItems{});
}

}  // namespace tilesieve::mask
