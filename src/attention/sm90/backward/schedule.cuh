// The backward kernel's scheduler.
#pragma once

#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// Takes tickets, and queues a step for each live pair of a row block and a query head. A lane
// classifies a pair.
template <class B>
TS_DEVICE void schedule_key_tiles(const BackwardParams& params, typename B::SharedMemory& shared) {
  const BackwardOrder* const order = params.workspace.order();
  const mask::Plan plan = with_tile<B::kRows, B::kKeys>(params.plan);
  QueueWriter queue(shared.queue);
  // All other roles wait for the first step.
  hw::wait_for_previous_kernel();
  for (;;) {
    const int ticket = hw::shuffle(draw_ticket(params.workspace.tickets()), 0);
    if (ticket >= hw::load_global(&order->all.tickets)) break;
    const RowWalk walk(plan, params.schedule, order, ticket);
    const int count = walk.step_count();
    const int all = count * walk.item().bundle;
    for (int base = 0; base < all; base += hw::kWarpSize) {
      const int position = min_of(base + hw::lane_index(), all - 1);
      const int member = position / count;
      const int index = position - member * count;
      BackwardStep step =
          walk.step(plan, params.size, params.workspace.slabs_per_head(), index, member);
      // An item's first and last steps stay even if empty: they start its sums and store them.
      const StepFlags ends = StepFlags::of(index == 0, index == count - 1);
      step.flags.bits |= ends.bits;
      queue.push_each(step, base + hw::lane_index() < all &&
                                (ends.bits != 0 || BackwardStep::has_share(step.flags)));
    }
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}});
}

}  // namespace tilesieve::attn::sm90
