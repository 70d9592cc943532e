// The order in which the backward kernel's math warpgroups take the stages of a step. Which of the
// three a shape gets depends on what its registers hold.
#pragma once

#include <cstdint>

#include "attention/sm90/backward/stages.cuh"
#include "attention/sm90/ping_pong.cuh"

namespace tilesieve::attn::sm90 {

// The first warpgroup makes two pieces of dQ, and the second one. A piece leaves during the product
// for dV or dK.
template <class B>
TS_DEVICE void run_with_odd_piece(BackwardStages<B>& math, StepFlags step) {
  while (!step.stop()) {
    math.await_queries(step);
    math.start_scores(step);
    math.start_weight_gradients(step);
    const BackwardStep next = math.differentiate(step);
    math.share_d_scores();
    math.start_query_gradients(math.group());
    math.start_value_gradients(step);
    math.template await_query_gradients<1>();
    math.hand_over_piece(step);
    // Survives "weaken wgmma_wait": Q is released later and refilled first. It frees P's registers.
    hw::wgmma_wait<0>();
    math.release_d_outs();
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
    math.release_keys(step);
    if (step.last()) {
      math.hand_over_d_keys();
      math.hand_over_d_values();
    }
    math.find_hidden(next);
    step = next.flags;
  }
}

enum class Makes : std::uint8_t { kValueGradients, kKeyGradients };

// A warpgroup's second piece of dQ leaves during its next product, which gives the writer time to
// empty the tray.
template <Makes kMakes, class B>
TS_DEVICE void run_with_split_products(BackwardStages<B>& math, StepFlags step) {
  static_assert(B::kSplitProducts && B::kPieces == 2 * kBackwardGroups);
  constexpr bool kWeighs = kMakes == Makes::kValueGradients;
  const auto start_step = [&](StepFlags flags) {
    math.await_queries(flags);
    if constexpr (kWeighs) {
      math.start_scores(flags);
    } else {
      math.start_weight_gradients(flags);
    }
  };
  start_step(step);
  for (;;) {
    const BackwardStep next = math.next_step();
    if constexpr (kWeighs) {
      math.pass_weights(step);
      math.start_value_gradients(step);
      hw::wgmma_wait<0>();
      math.release_d_outs();
      math.start_query_gradients(math.group());
      math.template await_query_gradients<0>();
      math.hand_over_piece(step);
    } else {
      math.take_weights(step);
      math.share_d_scores();
      math.start_query_gradients(math.group());
      math.start_key_gradients(step);
      math.template await_query_gradients<1>();
      math.hand_over_piece(step);
      hw::wgmma_wait<0>();
      math.release_queries();
    }
    math.start_query_gradients(math.group() + kBackwardGroups);
    math.fetch_hidden(next);
    math.find_hidden(next);
    math.template await_query_gradients<0>();
    math.release_keys(step);
    // After an item's last step, the next keys are still on their way.
    if (step.last()) {
      math.hand_over_piece(step);
      if constexpr (kWeighs) {
        math.hand_over_d_values();
      } else {
        math.hand_over_d_keys();
      }
    }
    if (next.flags.stop()) return;
    start_step(next.flags);
    if (!step.last()) math.hand_over_piece(step);
    step = next.flags;
  }
}

// A warpgroup issues its five products in one burst, and differentiates during the other's. Its
// piece of dQ is the step before's, whose dS the other warpgroup has long since shared. Both
// leave during the products for dK and dV: all others keep shared memory fully busy.
template <class B>
TS_DEVICE void run_with_late_shares(BackwardStages<B>& math, StepFlags step) {
  const PingPong<kBackwardGroups> turns(math.group());
  math.await_queries(step);
  math.start_scores(step);
  math.start_weight_gradients(step);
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
    math.start_weight_gradients(step);
    if (!previous.last()) turns.pass();
    math.find_hidden(next);
    if (previous.last()) math.hand_over_d_keys();
    next = math.differentiate(step);
    math.fetch_hidden(next);
    if (previous.last()) math.hand_over_d_values();
  }

  hw::wgmma_wait<0>();
  math.pin_key_gradients();
  math.start_query_gradients(math.group());
  math.hand_over_d_keys();
  math.hand_over_d_values();
  math.template await_query_gradients<0>();
  math.hand_over_piece(step);
}

// One pipeline runs through all of the block's work items. `warp` counts through the math warps.
template <class B>
TS_DEVICE void differentiate_key_tiles(const BackwardParams& params,
                                       typename B::SharedMemory& shared, int warp) {
  BackwardStages<B> math(params, shared, warp);
  const BackwardStep first = math.next_step();
  if (first.flags.stop()) return;
  math.clear_spare_rows();
  math.fetch_hidden(first);
  math.find_hidden(first);
  if constexpr (B::kLateShares) {
    run_with_late_shares(math, first.flags);
  } else if constexpr (B::kOddPiece) {
    run_with_odd_piece(math, first.flags);
  } else if (math.group() == 0) {
    run_with_split_products<Makes::kValueGradients>(math, first.flags);
  } else {
    run_with_split_products<Makes::kKeyGradients>(math, first.flags);
  }
  hw::stamp(hw::Stage::kEnd);
}

}  // namespace tilesieve::attn::sm90
