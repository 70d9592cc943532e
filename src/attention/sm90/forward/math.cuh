// The forward kernel's math warpgroups. Each owns 64 rows of every tile, or a part of their
// channels.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/epilogue.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/forward/modifiers.cuh"
#include "attention/sm90/forward/score_exchange.cuh"
#include "attention/sm90/ping_pong.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
class ForwardMath {
 public:
  // `warp` counts through the math warps.
  TS_DEVICE ForwardMath(const typename F::Params& params, typename F::SharedMemory& shared,
                        int warp)
      : params_(params),
        shared_(shared),
        warp_(shared, warp),
        steps_(shared.queue),
        queries_(shared.query_ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(F::kValuesInKeys ? shared.key_ring : shared.value_ring),
        bits_(shared.bit_ring),
        exchange_(warp),
        score_product_(shared.score_memory),
        output_(shared.output),
        modifiers_(params, shared, warp),
        epilogue_(params, shared, warp) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps exponentiate the next step's scores, even if those are another
  // item's. The loop turns just after both products have started, where its branches cost least.
  TS_DEVICE void run() {
    start_run();
    if (steps_.ahead().stop()) return;
    if (!kTakesQueriesEarly) take_queries();
    fetch_ahead();
    const Turns turns(warp_.group());
    keys_to_score_.wait_filled();
    start_scores();
    hw::wgmma_commit();  // stands for a PV

    // Whether the step is its item's first. An int stays in a uniform register, for which the
    // latent kernels would spill.
    std::conditional_t<F::kValuesInKeys, bool, int> first{};
    for (;;) {
      steps_.advance();
      forget_last_step();
      await_scores();
      // Most steps are plain: they lie inside an item and shift no row. Each branch that they take
      // costs them about 1%.
      ForwardStep step{};
      bool plain = !steps_.is_edge();
      if (F::kSpeculates && !plain) [[unlikely]] {
        step = open_edge();
        plain = is_plain_from_here(step);
      }
      plain &= !needs_maxima_;
      const Softmax before = softmax_;
      if (plain && stays_plain(before)) [[likely]] {
        first = false;
        if constexpr (!F::kSpeculates) take_inner_step();
        output_.carry_on(false, correction_);
        // A copy of QK spares these steps a jump. Without speculation's branch before it, ptxas
        // would move exponentials into it.
        if constexpr (F::kSpeculates) take_turn(turns);
      } else {
        if constexpr (!F::kSpeculates) step = open_edge();
        first = step.flags.first();
        const bool has_speculated = F::kSpeculates && plain;
        if (!has_speculated || !confirm_or_undo(before)) close_edge(step, has_speculated);
        if (steps_.ahead().stop()) break;
        if (!kTakesQueriesEarly && steps_.ahead().first()) take_queries();
        if constexpr (F::kSpeculates) {
          take_turn(turns);
          hw::keep_branch();
        }
      }
      if constexpr (!F::kSpeculates) take_turn(turns);
      start_output(first);
      turns.pass();
    }

    hw::stamp(hw::Stage::kPv);
    start_output(first);
    finish_softmax(item_);
    hw::wgmma_wait<0>();
    output_.pin();
    store_output(item_);
    await_sent_rows();
    hw::stamp(hw::Stage::kEnd);
  }

 private:
  using Hidden = HiddenScores<F::kKeys>;
  using Softmax = typename F::OutputProduct::Softmax;
  using Turns = PingPong<F::kMathGroups / F::kValueParts>;
  // The wait for the next keys stands before a branch. Just before the exponentials, ptxas would
  // move those above it and leave their sums for last, which costs 10%. Early keys make use of
  // that.
  static constexpr bool kAwaitsKeysFirst = F::kEarlyKeys == 0 && !F::kValuesInKeys;
  static constexpr bool kMayTrackLargest = (F::kOptions & kMaxLogit) != 0;
  // Others are still on their way then, or their scales still in use.
  static constexpr bool kTakesQueriesEarly = F::kQueriesInRegisters && !F::kQuantized;

  // Finds them when it is called.
  [[nodiscard]] TS_DEVICE auto pairs(unsigned item, int first_key) const {
    return [this, item, first_key] {
      return pairs_of(warp_.place_of(item).slab, params_.results.packing, first_key, late_lane());
    };
  }
  [[nodiscard]] TS_DEVICE auto pairs(const ForwardStep& step) const {
    return pairs(item_, step.first_key);
  }

  TS_DEVICE void fetch_ahead() {
    if (!F::kStagesBias || steps_.ahead().stop()) return;
    const int first_key = steps_.next_first_key();
    modifiers_.fetch(first_key, pairs(item_ + (steps_.ahead().first() ? 1 : 0), first_key));
  }

  // Only some steps write these, and only those read them. The compiler cannot see that, and would
  // keep registers for them throughout the loop.
  TS_DEVICE void forget_last_step() {
    hidden_ = {};
    correction_ = {};
    epilogue_.forget_totals();
  }

  TS_DEVICE void start_run() {
    const StepFlags flags = steps_.start_run();
    if (params_.scale.capped || modifiers_.need_edges()) steps_.make_all_edges();
    if (kTakesQueriesEarly && flags.first()) take_queries();
  }

  TS_DEVICE void take_queries() {
    hw::stamp(hw::Stage::kQk);
    const auto& tile = shared_.queries[queries_.wait_filled()];
    if constexpr (F::kQueriesInRegisters) {
      score_product_.hold_queries(params_, shared_.queue, tile, warp_.first_row());
      queries_.release_as_warp();
    } else if constexpr (F::kQuantized) {
      score_product_.round_queries_in_place(params_, shared_.queue, tile, warp_.first_row());
    } else if constexpr (F::kReadsQueries) {
      score_product_.hold_slices(tile, warp_.first_row(), warp_.group());
    }
  }

  TS_DEVICE void take_turn(const Turns& turns) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForTurn : hw::Stage::kQk);
    turns.take();
    stamp_detail(hw::Stage::kQk);
    start_scores();
  }

  // scores = Q K^T
  TS_DEVICE void start_scores() {
    const auto& keys = shared_.key_tile(keys_to_score_.stage());
    keys_to_score_.skip();
    score_product_.prepare(steps_.next_first_key());
    if constexpr (F::kQueriesInRegisters) {
      score_product_.start(scores_, keys);
    } else {
      score_product_.start(scores_, shared_.queries[queries_.stage()], warp_.group(), keys);
    }
  }

  TS_DEVICE void await_scores() {
    exponent_ =
        F::kPaged ? Exponent{{to_exponent_, to_exponent_}} : score_product_.exponent(params_);
    hw::wgmma_wait<1>();
    hw::stamp(hw::Stage::kSoftmax);
    score_product_.take(scores_);
    if constexpr (!F::kValuesInKeys) keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && steps_.is_last()) {
      if constexpr (F::kReadsQueries) {
        queries_.release_as_warp();
      } else {
        queries_.release_after_wgmma();
      }
    }
    if constexpr (F::kValueParts > 1) exchange_.add_halves(scores_, shared_.output.staging);
  }

  TS_DEVICE bool keeps_shifts(bool objects = false) {
    bounds_ = row_bounds(scores_);
    objects |= modifiers_.tracks_largest() && !largest_.reached_zero();
    return softmax_.keeps_shifts(bounds_, exponent_, objects);
  }

  // Once the shifts stay. Before the wait for the keys, it would put that and the vote in series.
  TS_DEVICE void accept_bounds() {
    if constexpr (kMayTrackLargest) largest_.raise(bounds_);
  }

  TS_DEVICE void await_keys_first() {
    if constexpr (kAwaitsKeysFirst) {
      hw::stamp(hw::Stage::kWaitForOperands);
      keys_to_score_.wait_filled();
      hw::stamp(hw::Stage::kSoftmax);
    }
  }

  TS_DEVICE bool stays_plain([[maybe_unused]] const Softmax& before) {
    if constexpr (F::kSpeculates) {
      return speculate(before);
    } else {
      const bool keeps = keeps_shifts(modifiers_.prepare_inner_step(steps_.first_key(), exponent_));
      await_keys_first();
      return keeps;
    }
  }

  // Makes a step's weights before it is known whether the shifts may stay, since their sums
  // most often show that. The scores are kept, so an edge can start over.
  TS_DEVICE bool speculate(const Softmax& before) {
    auto weights = scores_;
    softmax_.template exponentiate<0, F::kSpeculatedEarly>(weights, exponent_);
    if constexpr (F::kSpeculatedEarly > 0) await_keys_after(softmax_.sum_so_far());
    await_output(/*releases=*/true);
    softmax_.template exponentiate<F::kSpeculatedEarly, F::kKeys>(weights, exponent_);
    if constexpr (F::kOptions == kMaxLogit) {
      hw::pin(scores_);
      largest_.raise(row_bounds(scores_));
    }
    output_.take_weights(weights);
    output_.pin();
    // Never true. Without early keys, ptxas leaves all rounding for after the vote, and spills.
    const bool objects = F::kSpeculatedEarly == 0 && hw::zero_after(output_.first_weights()) != 0;
    const bool modest = softmax_.grew_modestly(before, output_.weight_range(), objects);
    if constexpr (F::kSpeculatedEarly == 0) keys_to_score_.wait_filled();
    return modest;
  }

  // A sum also grows fast where many weights are large, but none too large.
  TS_DEVICE bool confirm_or_undo(const Softmax& before) {
    hw::pin(scores_);
    if (keeps_shifts()) return true;
    softmax_ = before;
    return false;
  }

  // From its scores to its weights.
  TS_DEVICE void take_inner_step() {
    accept_bounds();
    // Under ALiBi, most heads give far keys no weight at all.
    if constexpr (F::kOptions == kAlibi) {
      if (softmax_.underflows(bounds_, exponent_)) {
        await_output(/*releases=*/true);
        return output_.clear_weights();
      }
    }
    modifiers_.add_inside(scores_);
    exponentiate(/*releases_values=*/true);
    modifiers_.drop_inside(scores_, steps_.first_key());
    output_.take_weights(scores_);
  }

  // The cheap test, for an edge. It knows nothing of scores below zero, where a bias may put all.
  TS_DEVICE bool surely_keeps_shifts() {
    if constexpr (F::kQuantized || F::kSpeculates) return false;
    if (modifiers_.has_bias()) return false;
    hw::pin(scores_);  // or the compiler keeps copies of them as integers
    if (!keeps_shifts()) return false;
    accept_bounds();
    return true;
  }

  TS_DEVICE ForwardStep describe_edge() {
    const ForwardStep step = steps_.describe();
    item_ += step.flags.first() ? 1 : 0;
    if constexpr (F::kPaged) {
      to_exponent_ = shared_.paged_keys.load(item_).to_exponent;
      exponent_.factor = {to_exponent_, to_exponent_};
    }
    if (step.flags.first()) modifiers_.start_item(pairs(step));
    if (step.flags.partial()) find_hidden(step);
    return step;
  }

  // Any step's way to its final scores.
  TS_DEVICE ForwardStep open_edge() {
    const ForwardStep step = describe_edge();
    // The warps wait for PV anyway, so the next run's latency costs least here.
    if (steps_.run_has_ended()) start_run();
    modify(step);
    return step;
  }

  [[nodiscard]] TS_DEVICE bool is_plain_from_here(const ForwardStep& step) const {
    // Tall tiles ascend through short windows, whose first tile some rows do not see.
    if (F::kMathGroups > 2 && softmax_.lacks_a_shift()) return false;
    const StepFlags next = steps_.ahead();
    return !step.flags.first() && !next.stop() && (kTakesQueriesEarly || !next.first());
  }

  // And from there to its weights.
  TS_DEVICE void close_edge(const ForwardStep& step, bool has_speculated) {
    const bool shifted = follow_maximum(step);
    const bool opening = step.flags.first() && item_ == 0;
    if constexpr (F::kSpeculates && F::kOptions == kMaxLogit)
      needs_maxima_ = hw::warp_any(!largest_.reached_zero());
    exponentiate(/*releases_values=*/!opening && !has_speculated);
    modifiers_.drop(scores_, step.first_key, pairs(step));
    output_.take_weights(scores_);
    if (!step.flags.first()) {
      output_.carry_on(shifted, correction_);
    } else if (!opening) {
      store_output(item_ - 1);
    }
  }

  // Returns whether the output needs `correction_`.
  TS_DEVICE bool follow_maximum(const ForwardStep& step) {
    await_keys_first();
    const WeightRange range = output_.weight_range();
    if (step.flags.first()) {
      finish_softmax(max_of(item_, 1U) - 1, /*stores=*/item_ > 0);
      softmax_.move_shifts(scores_, maxima(), exponent_, range, correction_);
      return false;
    }
    return !surely_keeps_shifts() &&
           softmax_.follow_maximum(scores_, maxima(), exponent_, range, correction_);
  }

  TS_DEVICE void find_hidden(const ForwardStep& step) {
    if constexpr (F::kPaged) {
      hidden_ = F::hidden(params_, shared_.paged_keys.load(item_), warp_.place_of(item_).slab,
                          step.first_key);
    } else if (step.flags.has(ForwardStep::kMasked)) {
      hw::stamp(hw::Stage::kWaitForMask);
      hidden_ = Hidden::of_patches(shared_.bits[bits_.wait_filled()].load(warp_.slab_index()),
                                   warp_.slab_index());
      bits_.release_as_warp();
    } else {
      hw::stamp(hw::Stage::kMask);
      hidden_ =
          Hidden::by_band(params_.plan.band, params_.results.packing,
                          warp_.place_of(item_).slab.queries.begin - step.first_key,
                          shared_.queue.keys.load(item_).key_end - step.first_key, late_lane());
    }
    hw::stamp(hw::Stage::kQk);
  }

  // Applies the soft cap, the modifiers and the mask.
  TS_DEVICE void modify(const ForwardStep& step) {
    if constexpr (!F::kPaged) {
      exponent_ = score_product_.finish(params_, scores_);
    } else if (params_.scale.capped) {
      ScoreScale{.to_tanh = shared_.paged_keys.load(item_).to_tanh}.cap(scores_);
    }
    modifiers_.add(scores_, step.first_key, pairs(step), exponent_);
    fetch_ahead();
    if (step.flags.partial()) {
      // Sums that ptxas could fold or share would become selects, which are slow beside wgmma.
      hidden_.for_each([&](int i, std::uint32_t is_hidden) {
        hw::set_to_sum_if(is_hidden, scores_[i], params_.scale.hidden, static_cast<float>(i + 1));
      });
    }
  }

  TS_DEVICE RowPair maxima() {
    RowPair maxima = row_maxima(scores_);
    if constexpr (kMayTrackLargest) largest_.follow(maxima);
    if (modifiers_.has_bias()) squeeze_lowest_logits(scores_, maxima);
    return maxima;
  }

  TS_DEVICE void await_output(bool releases) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kPv : hw::Stage::kSoftmax);
    hw::wgmma_wait<0>();
    stamp_detail(hw::Stage::kSoftmax);
    output_.pin();
    values_.release_after_wgmma_if(releases);
  }

  // This wait ends the basic block, or ptxas would move the wait for PV above the exponentials.
  TS_DEVICE void await_keys_after(float sum) {
    hw::stamp(hw::Stage::kWaitForOperands);
    keys_to_score_.wait_filled_after(sum);
  }

  // The early keys fit beside the last step's PV. With that done, weights are rounded into its
  // registers between the remaining exponentials.
  TS_DEVICE void exponentiate(bool releases_values) {
    softmax_.template exponentiate<0, F::kEarlyKeys>(scores_, exponent_);
    if constexpr (F::kEarlyKeys > 0) {
      hw::pin(scores_);
      await_keys_after(softmax_.sum_so_far());
    }
    await_output(releases_values);
    // These may need the stage that PV has just freed.
    if constexpr (F::kValuesInKeys) keys_to_score_.wait_filled();
    softmax_.template exponentiate<F::kEarlyKeys, F::kKeys>(scores_, exponent_);
  }

  // output += weights V
  TS_DEVICE void start_output(bool first) {
    const int stage = F::kJoinsLoads || F::kValuesInKeys ? values_.stage() : values_.wait_filled();
    if constexpr (F::kValueParts == 1) {
      output_.start(stage, first);
    } else {
      output_.start(stage, first, warp_.first_channel());
    }
  }

  TS_DEVICE void finish_softmax(unsigned item, bool stores = true) {
    epilogue_.finish_softmax(softmax_, largest_, modifiers_.tracks_largest(), item, stores);
  }

  TS_DEVICE void store_output(unsigned item) {
    epilogue_.store_output(output_, modifiers_.dropout(), exchange_.buffer(), item);
  }

  const typename F::Params& params_;
  typename F::SharedMemory& shared_;
  ForwardWarp<F> warp_;
  unsigned item_ = ~0U;  // whose scores came last
  ForwardSteps<Readers::kWarp, F> steps_;
  hw::RingReader<F::kQueryStages> queries_;
  hw::RingReader<F::kKeyStages> keys_;
  hw::RingReader<F::kKeyStages> keys_to_score_;
  hw::RingReader<F::kKeyStages> values_;
  hw::RingReader<F::kBitStages> bits_;
  ScoreExchange exchange_;

  typename F::ScoreProduct score_product_;
  hw::Accumulator<F::kKeys> scores_;  // [rows, keys]; then their weights
  typename F::OutputProduct output_;
  Hidden hidden_{};
  Exponent exponent_{};
  Softmax softmax_;
  RowPair bounds_{};  // of the scores
  RowPair correction_{};
  RowModifiers<F> modifiers_;
  ForwardEpilogue<F> epilogue_;
  LargestScores largest_;
  // Bounds cannot follow a largest score that is below zero.
  bool needs_maxima_ = false;
  float to_exponent_ = 0;  // of a paged item, whose keys have a scale of their own
};

}  // namespace tilesieve::attn::sm90
