// The main loop of DeferredDq: see pipelines.cuh.
#pragma once

#include "attention/sm90/backward/stages.cuh"
#include "attention/sm90/ping_pong.cuh"

namespace tilesieve::attn::sm90 {

// A warpgroup issues its five products in one burst, and differentiates during the other's. Its
// piece of dQ is the step before's, whose dS the other warpgroup shared before it passed the turn.
// Both leave during the products for dK and dV: all others keep shared memory fully busy.
//
// A warp seldom waits for the tensor cores, but pays for each of its own instructions, and about 35
// cycles for a branch. So what few steps need is gathered behind two.
template <BackwardShape kShape, class B>
TS_DEVICE void run_pipeline(DeferredDq<kShape>, BackwardStages<B>& math, StepFlags step) {
  math.await_queries(step);
  math.start_scores(step);
  math.start_d_p(step);
  BackwardStep next = math.next_step();
  math.await_products();
  math.apply_soft_cap();
  math.differentiate_at_once(step);
  math.hide(step);
  math.fetch_modifiers(next);
  math.fetch_hidden(next);
  // Each burst makes the share of the step before, so the first needs a stand-in.
  StepFlags previous{BackwardStep::kNoShare};
  math.store_d_scores();
  math.fence_d_scores();
  const PingPong<kBackwardGroups> turns(math.group());

  for (;;) {
    hw::stamp(hw::Stage::kWaitForTurn);
    turns.take();
    math.start_query_gradients(math.group());
    math.start_key_gradients(step);
    math.store_d_scores();
    math.await_staging();
    math.template await_query_gradients<1>();
    math.release_keys(previous);
    math.stage_piece(previous);
    hw::wgmma_wait<0>();
    math.release_queries();
    math.start_value_gradients(step);
    math.fence_d_scores();
    // The next item's operands may be late, which must not hold up the other warpgroup.
    if (step.last()) turns.pass();
    if (next.flags.stop()) break;

    previous = step;
    step = next.flags;
    math.await_queries(step);
    hw::wgmma_wait<0>();
    math.release_d_outs();
    math.start_scores(step);
    math.start_d_p(step);
    if (!previous.last()) turns.pass();

    // A step is first if and only if the one before is last.
    constexpr std::uint32_t kRare = StepFlags::kFirst | StepFlags::kPartial;
    const BackwardStep current = next;
    next = math.next_step();
    math.forget_hidden();
    if ((hw::opaque(step.bits) & kRare) != 0 || math.caps_apart()) {
      math.find_hidden(current);
      if (step.first()) math.hand_over_d_keys(previous);
      math.await_products();
      math.apply_soft_cap();
    } else {
      math.await_products();
    }
    math.differentiate_at_once(step);
    math.fetch_modifiers(next);
    if ((hw::opaque(step.bits | next.flags.bits) & kRare) != 0) {
      math.hide(step);
      math.fetch_hidden(next);
      if (step.first()) math.hand_over_d_values(previous);
    }
  }

  hw::wgmma_wait<0>();
  math.pin_key_gradients();
  turns.take();
  turns.pass();
  math.start_query_gradients(math.group());
  math.hand_over_d_keys(step);
  math.hand_over_d_values(step);
  math.template await_query_gradients<0>();
  math.hand_over_piece(step);
}

}  // namespace tilesieve::attn::sm90
