// The main loop of DeferredDq: see pipelines.cuh.
#pragma once

#include "attention/sm90/backward/stages.cuh"
#include "attention/sm90/ping_pong.cuh"

namespace tilesieve::attn::sm90 {

// A warpgroup issues its five products in one burst, and differentiates during the other's. Its
// piece of dQ is the step before's, whose dS the other warpgroup has long since shared. Both
// leave during the products for dK and dV: all others keep shared memory fully busy.
template <BackwardShape kShape, class B>
TS_DEVICE void run_pipeline(DeferredDq<kShape>, BackwardStages<B>& math, StepFlags step) {
  const PingPong<kBackwardGroups> turns(math.group());
  math.await_queries(step);
  math.start_scores(step);
  math.start_d_p(step);
  BackwardStep next = math.differentiate(step);
  math.fetch_hidden(next);
  // Each burst makes the share of the step before, so the first needs a stand-in.
  StepFlags previous{BackwardStep::kNoShare};
  math.share_d_scores();

  for (;;) {
    hw::stamp(hw::Stage::kWaitForTurn);
    turns.take();
    math.start_query_gradients(math.group());
    math.start_key_gradients(step);
    math.store_d_scores();
    math.template await_query_gradients<1>();
    math.release_keys(previous);
    math.hand_over_piece(previous);
    hw::wgmma_wait<0>();
    math.release_queries();
    math.start_value_gradients(step);
    // The next item's operands may be late, which must not hold up the other warpgroup.
    if (step.last()) turns.pass();
    math.publish_d_scores();
    if (next.flags.stop()) break;

    previous = step;
    step = next.flags;
    math.await_queries(step);
    hw::wgmma_wait<0>();
    math.release_d_outs();
    math.start_scores(step);
    math.start_d_p(step);
    if (!previous.last()) turns.pass();
    math.find_hidden(next);
    if (previous.last()) math.hand_over_d_keys(previous);
    next = math.differentiate(step);
    math.fetch_hidden(next);
    if (previous.last()) math.hand_over_d_values(previous);
  }

  hw::wgmma_wait<0>();
  math.pin_key_gradients();
  math.start_query_gradients(math.group());
  math.hand_over_d_keys(step);
  math.hand_over_d_values(step);
  math.template await_query_gradients<0>();
  math.hand_over_piece(step);
}

}  // namespace tilesieve::attn::sm90
