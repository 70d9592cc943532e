// The forward kernel's math warpgroups. Each owns 64 rows of every tile, or a part of their
// channels.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/forward/modifiers.cuh"
#include "attention/sm90/forward/running_sums.cuh"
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
        warp_(warp),
        steps_(shared.queue),
        queries_(shared.query_ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(F::kValuesInKeys ? shared.key_ring : shared.value_ring),
        bits_(shared.bit_ring),
        exchange_(warp),
        score_product_(shared.score_memory),
        output_(shared.output),
        modifiers_(params, shared, warp) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps exponentiate the next step's scores, even if those are another
  // item's. The loop turns just after both products have started, where its branches cost least.
  TS_DEVICE void run() {
    start_run();
    if (steps_.ahead().stop()) return;
    if (!kTakesQueriesEarly) take_queries();
    fetch_ahead();
    const Turns turns(group());
    keys_to_score_.wait_filled();
    start_scores();
    hw::wgmma_commit();  // stands for a PV

    bool first = false;  // the step is its item's
    for (;;) {
      steps_.advance();
      forget_last_step();
      await_scores();
      // Most steps are whole tiles inside an item that shift no row. Each branch that they take
      // costs them about 1%.
      if (!steps_.is_edge() && stays_plain()) [[likely]] {
        first = false;
        take_inner_step();
        output_.carry_on(false, correction_);
        if constexpr (F::kCopiesQk) take_turn(turns);
      } else {
        const ForwardStep step = describe_edge();
        first = step.flags.first();
        // The warps wait for PV anyway, so the next run's latency costs least here.
        if (steps_.run_has_ended()) start_run();
        take_edge(step);
        if (steps_.ahead().stop()) break;
        if (!kTakesQueriesEarly && steps_.ahead().first()) take_queries();
        if constexpr (F::kCopiesQk) {
          take_turn(turns);
          hw::keep_branch();
        }
      }
      if constexpr (!F::kCopiesQk) take_turn(turns);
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
  using Element = typename F::Element;
  using Turns = PingPong<F::kMathGroups / F::kValueParts>;
  // The wait for the next keys stands before a branch. Just before the exponentials, ptxas would
  // move those above it and leave their sums for last, which costs 10%. Early keys make use of
  // that.
  static constexpr bool kAwaitsKeysFirst = F::kEarlyKeys == 0 && !F::kValuesInKeys;
  static constexpr bool kMayTrackLargest = (F::kOptions & kMaxLogit) != 0;
  // Others are still on their way then, or their scales still in use.
  static constexpr bool kTakesQueriesEarly = F::kQueriesInRegisters && !F::kQuantized;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int slab_index() const {
    return F::kValueParts == 1 ? warp_ : warp_ % F::kSlabs;
  }
  [[nodiscard]] TS_DEVICE int first_row() const { return slab_index() * kWarpRows; }
  [[nodiscard]] TS_DEVICE int first_channel() const {
    return F::kValueParts == 1 ? 0 : warp_ / F::kSlabs * F::kPartChannels;
  }

  [[nodiscard]] TS_DEVICE SlabPlace place_of(unsigned item) const {
    return shared_.places.load(item, slab_index());
  }

  // Finds them when it is called.
  [[nodiscard]] TS_DEVICE auto pairs(unsigned item, int first_key) const {
    return [this, item, first_key] {
      return pairs_of(place_of(item).slab, params_.results.packing, first_key, late_lane());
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
    totals_ = {};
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
      score_product_.hold_queries(params_, shared_.queue, tile, first_row());
      queries_.release_as_warp();
    } else if constexpr (F::kQuantized) {
      score_product_.round_queries_in_place(params_, shared_.queue, tile, first_row());
    } else if constexpr (F::kReadsQueries) {
      score_product_.hold_slices(tile, first_row(), group());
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
      score_product_.start(scores_, shared_.queries[queries_.stage()], group(), keys);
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
    if (!softmax_.keeps_shifts(bounds_, exponent_, objects)) return false;
    if constexpr (kMayTrackLargest) largest_.raise(bounds_);
    return true;
  }

  TS_DEVICE void await_keys_first() {
    if constexpr (kAwaitsKeysFirst) {
      hw::stamp(hw::Stage::kWaitForOperands);
      keys_to_score_.wait_filled();
      hw::stamp(hw::Stage::kSoftmax);
    }
  }

  TS_DEVICE bool stays_plain() {
    const bool keeps = keeps_shifts(modifiers_.prepare_inner_step(steps_.first_key(), exponent_));
    await_keys_first();
    return keeps;
  }

  // From its scores to its weights.
  TS_DEVICE void take_inner_step() {
    // Under ALiBi, most heads give far keys no weight at all.
    if constexpr (F::kOptions == kAlibi) {
      if (softmax_.underflows(bounds_, exponent_)) {
        await_output(/*opening=*/false);
        return output_.clear_weights();
      }
    }
    modifiers_.add_inside(scores_);
    exponentiate(/*opening=*/false);
    modifiers_.drop_inside(scores_, steps_.first_key());
    output_.take_weights(scores_);
  }

  // The cheap test, for an edge. It knows nothing of scores below zero, where a bias may put all.
  TS_DEVICE bool surely_keeps_shifts() {
    if constexpr (F::kQuantized) return false;
    if (modifiers_.has_bias()) return false;
    hw::pin(scores_);  // or the compiler keeps copies of them as integers
    return keeps_shifts();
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

  // Any step, from its scores to its weights.
  TS_DEVICE void take_edge(const ForwardStep& step) {
    const bool shifted = follow_maximum(step);
    const bool opening = step.flags.first() && item_ == 0;
    exponentiate(opening);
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
    modify(step);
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
      hidden_ =
          F::hidden(params_, shared_.paged_keys.load(item_), place_of(item_).slab, step.first_key);
    } else if (step.flags.has(ForwardStep::kMasked)) {
      hw::stamp(hw::Stage::kWaitForMask);
      hidden_ =
          Hidden::of_patches(shared_.bits[bits_.wait_filled()].load(slab_index()), slab_index());
      bits_.release_as_warp();
    } else {
      hw::stamp(hw::Stage::kMask);
      hidden_ =
          Hidden::by_band(params_.plan.band, params_.results.packing,
                          place_of(item_).slab.queries.begin - step.first_key,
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

  TS_DEVICE void await_output(bool opening) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kPv : hw::Stage::kSoftmax);
    hw::wgmma_wait<0>();
    stamp_detail(hw::Stage::kSoftmax);
    output_.pin();
    values_.release_after_wgmma_if(!opening);
  }

  // The early keys fit beside the last step's PV. With that done, weights are rounded into its
  // registers between the remaining exponentials.
  TS_DEVICE void exponentiate(bool opening) {
    softmax_.template exponentiate<0, F::kEarlyKeys>(scores_, exponent_);
    // This wait ends the basic block, or ptxas would move the wait for PV above the exponentials.
    if constexpr (F::kEarlyKeys > 0) {
      hw::stamp(hw::Stage::kWaitForOperands);
      hw::pin(scores_);
      keys_to_score_.wait_filled_after(softmax_.sum_so_far());
    }
    await_output(opening);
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
      output_.start(stage, first, first_channel());
    }
  }

  // Has no branch, so that its long chains run beside the search for the next item's maxima.
  TS_DEVICE void finish_softmax(unsigned item, bool stores = true) {
    const RowResults& results = params_.results;
    const SlabPlace place = place_of(item);
    totals_ = softmax_.finish(results.sinks_of(place.slab));
    softmax_.reset();
    stores &= first_channel() == 0;
    results.store_totals(place, totals_, stores);
    if (modifiers_.tracks_largest() && stores) {
      results.store_numbers(place.slab, params_.row_maxima,
                            largest_.of_quad(params_.modifier.to_logit()));
      if (!F::kFolds || Segment::is_last(place.part.segment)) largest_ = {};
    }
  }

  // After an item's last one, the output and the totals are the item's.
  TS_DEVICE void fold_segment(const SlabPlace& place) {
    using Running = RunningSums<F::kMathWarps * hw::kWarpSize, typename F::OutputProduct::Output>;
    static_assert(Running::kBlockBytes * kNominalBlocks <= F::kRunningSumsBytes);
    const Running running(params_.running_sums, warp_ * hw::kWarpSize + late_lane());
    if ((place.part.segment & Segment::kFollows) != 0) running.fold_into(output_.sums(), totals_);
    if (!Segment::is_last(place.part.segment)) return running.keep(output_.sums(), totals_);
    const RowResults& results = params_.results;
    totals_ = SoftmaxTotals::of(totals_.shift, totals_.sum, results.sinks_of(place.slab));
    results.store_totals(place, totals_, first_channel() == 0);
  }

  // The epilogue.
  TS_DEVICE void store_output(unsigned item) {
    hw::stamp(hw::Stage::kStore);
    const RowResults& results = params_.results;
    const auto& sums = output_.finish(params_, shared_.queue, totals_.sum);
    const SlabPlace place = place_of(item);
    const Slab& slab = place.slab;
    if (slab.queries.empty()) return;
    if constexpr (F::kMaySplit) {
      if (place.part.is_split()) [[unlikely]] {
        return results.store_partial<F::kPartChannels>(place, sums, output_.rounded_sums(),
                                                       first_channel());
      }
    }
    if constexpr (F::kFolds) {
      if (place.part.segment != 0) [[unlikely]] {
        fold_segment(place);
        output_.pin();  // or the compiler makes copies of it, which spill
        if (!Segment::is_last(place.part.segment)) return;
      }
    }
    if constexpr (F::kPaged) totals_.amplify(shared_.paged_keys.load(item).gain);
    const Dropout dropout = modifiers_.dropout();
    send_rows<F::kPartChannels>(sums, output_factors(totals_, dropout),
                                shared_.output.staging[exchange_.buffer()], params_.out_map,
                                {slab.batch, slab.queries, slab.head}, first_channel());
    // After the fence of those rows, which would wait for these stores.
    if constexpr (F::kKeepsResidual) {
      if (!F::kModifies || results.residual != nullptr) {
        results.store_residual<Element, F::kPartChannels>(
            place, sums, residual_factors(totals_, output_.rounded_sums(), dropout),
            first_channel());
      }
    }
  }

  const typename F::Params& params_;
  typename F::SharedMemory& shared_;
  int warp_;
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
  typename F::OutputProduct::Softmax softmax_;
  RowPair bounds_{};  // of the scores
  RowPair correction_{};
  OnlineSoftmax::Totals totals_{};
  RowModifiers<F> modifiers_;
  LargestScores largest_;
  float to_exponent_ = 0;  // of a paged item, whose keys have a scale of their own
};

}  // namespace tilesieve::attn::sm90
