// The main loop of SplitProducts: see pipelines.cuh.
#pragma once

#include <cstdint>

#include "attention/sm90/backward/stages.cuh"

namespace tilesieve::attn::sm90 {

enum class Makes : std::uint8_t { kValueGradients, kKeyGradients };

// A warpgroup's second piece of dQ leaves during its next product, which gives the writer time to
// empty the staging buffer.
template <Makes kMakes, class B>
TS_DEVICE void run_warpgroup(BackwardStages<B>& math, StepFlags step) {
  constexpr bool kMakesP = kMakes == Makes::kValueGradients;
  const auto start_step = [&](StepFlags flags) {
    math.await_queries(flags);
    if constexpr (kMakesP) {
      math.start_scores(flags);
    } else {
      math.start_d_p(flags);
    }
  };
  start_step(step);
  for (;;) {
    const BackwardStep next = math.next_step();
    if constexpr (kMakesP) {
      math.pass_weights(step);
      math.start_value_gradients(step);
      hw::wgmma_wait<0>();
      math.release_d_outs();
      math.await_d_scores();
      math.start_query_gradients(math.group());
      math.template await_query_gradients<0>();
      math.hand_over_piece(step);
    } else {
      math.take_weights(step);
      math.share_d_scores();
      math.await_d_scores();
      math.start_query_gradients(math.group());
      math.start_key_gradients(step);
      math.template await_query_gradients<1>();
      math.hand_over_piece(step);
      hw::wgmma_wait<0>();
      math.release_queries();
    }
    math.start_query_gradients(math.group() + kBackwardGroups);
    math.fetch_modifiers(next);
    math.fetch_hidden(next);
    math.find_hidden(next);
    math.template await_query_gradients<0>();
    math.release_keys(step);
    // After an item's last step, the next keys are still on their way.
    if (step.last()) {
      math.hand_over_piece(step);
      if constexpr (kMakesP) {
        math.hand_over_d_values(step);
      } else {
        math.hand_over_d_keys(step);
      }
    }
    if (next.flags.stop()) return;
    start_step(next.flags);
    if (!step.last()) math.hand_over_piece(step);
    step = next.flags;
  }
}

template <BackwardShape kShape, class B>
TS_DEVICE void run_pipeline(SplitProducts<kShape>, BackwardStages<B>& math, StepFlags step) {
  if (math.group() == 0) {
    run_warpgroup<Makes::kValueGradients>(math, step);
  } else {
    run_warpgroup<Makes::kKeyGradients>(math, step);
  }
}

}  // namespace tilesieve::attn::sm90
