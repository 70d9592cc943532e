// The main loop of UnevenDq: see pipelines.cuh.
#pragma once

#include "attention/sm90/backward/stages.cuh"

namespace tilesieve::attn::sm90 {

// A piece of dQ leaves during the product for dV or dK.
template <BackwardShape kShape, class B>
TS_DEVICE void run_pipeline(UnevenDq<kShape>, BackwardStages<B>& math, StepFlags step) {
  while (!step.stop()) {
    math.await_queries(step);
    math.start_scores(step);
    math.start_d_p(step);
    const BackwardStep next = math.differentiate(step);
    math.share_d_scores();
    math.await_d_scores();
    math.start_query_gradients(math.group());
    math.start_value_gradients(step);
    math.template await_query_gradients<1>();
    math.hand_over_piece(step);
    // Survives "weaken wgmma_wait": Q is released later and refilled first. It frees P's registers.
    hw::wgmma_wait<0>();
    math.release_d_outs();
    math.fetch_modifiers(next);
    math.fetch_hidden(next);
    if (math.group() == 0) {
      math.start_query_gradients(kBackwardGroups);
      math.start_key_gradients_from_shared(step);
      math.template await_query_gradients<1>();
      math.hand_over_piece(step);
    } else {
      math.start_key_gradients_from_shared(step);
    }
    hw::wgmma_wait<0>();
    math.release_queries();
    step.bits = hw::opaque(step.bits);  // or ptxas tests it early, and spills the answer
    math.release_keys(step);
    if (step.last()) {
      math.hand_over_d_keys(step);
      math.hand_over_d_values(step);
    }
    math.find_hidden(next);
    step = next.flags;
  }
}

}  // namespace tilesieve::attn::sm90
