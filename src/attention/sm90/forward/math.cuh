// The forward kernel's math warpgroups. Each owns 64 rows of every tile, or a part of their
// channels.
#pragma once

#include <cstdint>

#include "attention/common/modified_rows.cuh"
#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/layout.cuh"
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
        queries_(shared.query_ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(shared.value_ring),
        bits_(shared.bit_ring),
        output_(shared.output) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps exponentiate the next step's scores, even if those are another
  // item's. The loop turns just after both products have started, where its branches cost nothing.
  TS_DEVICE void run() {
    ForwardSteps<Readers::kWarp, F::kKeys> steps(shared_.queue);
    ForwardStep next = steps.next();  // its QK is under way
    StepFlags step{};                 // its PV is
    if (next.flags.stop()) return;
    const PingPong<F::kMathGroups> turns(group());
    await_queries(next);
    keys_to_score_.wait_filled();
    start_scores(next);
    hw::wgmma_commit();  // stands for a PV

    for (bool opening = true;; opening = false) {
      const ForwardStep after = steps.next();
      // Most steps are whole tiles inside an item that shift no row. Each branch that they take
      // costs them about 1%.
      if (next.flags.bits != 0) [[unlikely]] {
        if (step.last()) finish_softmax();
        if constexpr (F::kPaged) to_exponent_ = shared_.paged_keys.load(finished_).to_exponent;
        find_hidden(next);
      }
      const bool is_inner = next.flags.bits == 0 && !params_.scale.capped && is_plain_;
      await_scores(next.flags);
      if (is_inner && keeps_shifts()) [[likely]] {
        exponentiate([&](int i) { return score_product_.score(scores_, i); }, /*opening=*/false);
        output_.take_weights(scores_);
        output_.carry_on(false, correction_);
      } else {
        const bool shifted = follow_maximum(next);
        exponentiate([&](int i) { return scores_[i]; }, opening);
        if constexpr (F::kModifies) {
          if (params_.modifier.dropout.drops())
            drop_weights(params_.modifier, pairs(next), scores_);
        }
        output_.take_weights(scores_);
        if (step.last()) {
          store_output();
        } else if (!opening) {
          output_.carry_on(shifted, correction_);
        }
        if (after.flags.stop()) break;
        await_queries(after);
      }

      hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForTurn : hw::Stage::kQk);
      turns.take();
      stamp_detail(hw::Stage::kQk);
      start_scores(after);
      step = next.flags;
      next = after;
      values_.wait_filled();
      start_output(step);
      turns.pass();
    }

    hw::stamp(hw::Stage::kPv);
    values_.wait_filled();
    start_output(next.flags);
    finish_softmax();
    hw::wgmma_wait<0>();
    output_.pin();
    store_output();
    await_sent_rows();
    hw::stamp(hw::Stage::kEnd);
  }

 private:
  using Hidden = HiddenScores<F::kKeys>;
  using Element = typename F::Element;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int slab_index() const {
    return F::kValueParts == 1 ? warp_ : warp_ % F::kSlabs;
  }
  [[nodiscard]] TS_DEVICE int first_row() const { return slab_index() * kWarpRows; }
  [[nodiscard]] TS_DEVICE int first_channel() const {
    return F::kValueParts == 1 ? 0 : warp_ / F::kSlabs * F::kPartChannels;
  }

  // With the items before the step's all finished.
  [[nodiscard]] TS_DEVICE RowPairs pairs(const ForwardStep& step) const {
    const mask::HeadPacking& packing = params_.results.packing;
    return pairs_of(Slab::of(shared_.queue.rows.load(finished_), packing, slab_index()), packing,
                    step.first_key, late_lane());
  }

  TS_DEVICE void await_queries(const ForwardStep& step) {
    if (step.flags.first()) {
      hw::stamp(hw::Stage::kQk);
      const auto& tile = shared_.queries[queries_.wait_filled()];
      if constexpr (F::kQueriesInRegisters) {
        score_product_.hold_queries(params_, shared_.queue, tile, first_row());
        queries_.release_as_warp();
      } else if constexpr (F::kQuantized) {
        score_product_.round_queries_in_place(params_, shared_.queue, tile, first_row());
      }
    }
  }

  // scores = Q K^T
  TS_DEVICE void start_scores(const ForwardStep& step) {
    const auto& keys = shared_.keys[keys_to_score_.stage()];
    keys_to_score_.skip();
    if constexpr (F::kQueriesInRegisters) {
      score_product_.start(scores_, keys, step.first_key);
    } else {
      score_product_.start(scores_, shared_.queries[queries_.stage()],
                           slab_index() / hw::kWarpsPerWarpgroup, keys, step.first_key);
    }
  }

  // With the items before the step's all finished, but for their output.
  TS_DEVICE void find_hidden(const ForwardStep& step) {
    if (!step.flags.partial()) return;
    if constexpr (F::kPaged) {
      const Slab slab =
          Slab::of(shared_.queue.rows.load(finished_), params_.results.packing, slab_index());
      hidden_ = F::hidden(params_, shared_.paged_keys.load(finished_), slab, step.first_key);
    } else if (step.flags.has(ForwardStep::kMasked)) {
      hw::stamp(hw::Stage::kWaitForMask);
      hidden_ =
          Hidden::of_patches(shared_.bits[bits_.wait_filled()].load(slab_index()), slab_index());
      bits_.release_as_warp();
    } else {
      hw::stamp(hw::Stage::kMask);
      const ItemRows rows = shared_.queue.rows.load(finished_);
      const mask::HeadPacking& packing = params_.results.packing;
      hidden_ =
          Hidden::by_band(params_.plan.band, packing,
                          Slab::of(rows, packing, slab_index()).queries.begin - step.first_key,
                          shared_.queue.keys.load(finished_).key_end - step.first_key, late_lane());
    }
    hw::stamp(hw::Stage::kQk);
  }

  TS_DEVICE void await_scores(StepFlags flags) {
    exponent_ =
        F::kPaged ? Exponent{{to_exponent_, to_exponent_}} : score_product_.exponent(params_);
    hw::wgmma_wait<1>();
    hw::stamp(hw::Stage::kSoftmax);
    score_product_.pin(scores_);
    keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && flags.last()) queries_.release_after_wgmma();
  }

  TS_DEVICE bool keeps_shifts() {
    const RowPair bounds = score_product_.bounds(scores_);
    if constexpr (F::kModifies) largest_.raise(bounds);
    return softmax_.keeps_shifts(bounds, exponent_, output_.weight_range());
  }

  // Returns whether the output needs `correction_`.
  TS_DEVICE bool follow_maximum(const ForwardStep& step) {
    const PairModifier& modifier = params_.modifier;
    if constexpr (!F::kPaged) {
      exponent_ = score_product_.finish(params_, scores_);
    } else if (params_.scale.capped) {
      ScoreScale{.to_tanh = shared_.paged_keys.load(finished_).to_tanh}.cap(scores_);
    }
    if constexpr (F::kModifies) {
      if (modifier.adds()) modifier.add<Element>(scores_, pairs(step));
      exponent_.factor = {modifier.to_exponent(), modifier.to_exponent()};
    }
    if (step.flags.partial()) {
      // Sums that ptxas could fold or share would become selects, which are slow beside wgmma.
      hidden_.for_each([&](int i, std::uint32_t is_hidden) {
        hw::set_to_sum_if(is_hidden, scores_[i], params_.scale.hidden, static_cast<float>(i + 1));
      });
    }
    if constexpr (F::kModifies) {
      const RowPair maxima = largest_.follow(modifier, scores_);
      is_plain_ = !modifier.any() && (params_.row_maxima == nullptr || largest_.reached_zero());
      return softmax_.follow_maximum(scores_, maxima, exponent_, output_.weight_range(),
                                     correction_);
    } else {
      return softmax_.follow_maximum(scores_, exponent_, output_.weight_range(), correction_);
    }
  }

  // The early keys fit beside the last step's PV. With that done, weights are rounded into its
  // registers between the remaining exponentials.
  template <class Score>
  TS_DEVICE void exponentiate(Score score, bool opening) {
    softmax_.template exponentiate<0, F::kEarlyKeys>(scores_, score, exponent_);
    hw::stamp(hw::Stage::kWaitForOperands);
    // This wait ends the basic block, or ptxas would move the wait for PV above the exponentials.
    if constexpr (F::kEarlyKeys > 0) {
      hw::pin(scores_);
      keys_to_score_.wait_filled_after(softmax_.sum_so_far());
    } else {
      keys_to_score_.wait_filled();
    }
    hw::stamp(hw::kTracesDetail ? hw::Stage::kPv : hw::Stage::kSoftmax);
    hw::wgmma_wait<0>();
    stamp_detail(hw::Stage::kSoftmax);
    output_.pin();
    if (!opening) values_.release_after_wgmma();
    softmax_.template exponentiate<F::kEarlyKeys, F::kKeys>(scores_, score, exponent_);
  }

  // output += weights V
  TS_DEVICE void start_output(StepFlags flags) {
    if constexpr (F::kValueParts == 1) {
      output_.start(values_.stage(), flags.first());
    } else {
      output_.start(values_.stage(), flags.first(), first_channel());
    }
  }

  // A paged call splits each request's keys in its own way.
  [[nodiscard]] TS_DEVICE decltype(auto) results_of([[maybe_unused]] unsigned item) const {
    if constexpr (F::kPaged) {
      return params_.results.with_splits(shared_.paged_keys.load(item).splits);
    } else {
      return (params_.results);
    }
  }

  TS_DEVICE void finish_softmax() {
    const RowResults& results = results_of(finished_);
    const ItemRows rows = shared_.queue.rows.load(finished_++);
    const Slab slab = Slab::of(rows, results.packing, slab_index());
    totals_ = softmax_.finish(results.sinks_of(slab));
    softmax_.reset();
    if (first_channel() != 0) return;
    results.store_totals(slab, rows.split, totals_);
    if (F::kModifies && params_.row_maxima != nullptr) {
      results.store_numbers(slab, params_.row_maxima,
                            largest_.of_quad(params_.modifier.to_logit()));
      largest_ = {};
    }
  }

  // The epilogue of the last finished item.
  TS_DEVICE void store_output() {
    hw::stamp(hw::Stage::kStore);
    const RowResults& results = results_of(finished_ - 1);
    const auto& sums = output_.finish(params_, shared_.queue, totals_.sum);
    const ItemRows rows = shared_.queue.rows.load(finished_ - 1);
    const Slab slab = Slab::of(rows, results.packing, slab_index());
    if (slab.queries.empty()) return;
    if constexpr (F::kMaySplit) {
      if (results.splits > 1) [[unlikely]] {
        return results.store_partial<F::kPartChannels>(slab, rows.split, sums,
                                                       output_.rounded_sums(), first_channel());
      }
    }
    if constexpr (F::kPaged) totals_.amplify(shared_.paged_keys.load(finished_ - 1).gain);
    const Dropout dropout = F::kModifies ? params_.modifier.dropout : Dropout{};
    if constexpr (F::kKeepsResidual) {
      if (!F::kModifies || results.residual != nullptr) {
        results.store_residual<Element, F::kPartChannels>(
            slab, sums, residual_factors(totals_, output_.rounded_sums(), dropout),
            first_channel());
      }
    }
    send_rows<F::kPartChannels>(sums, output_factors(totals_, dropout), shared_.output.staging[warp_],
                                params_.out_map, {slab.batch, slab.queries, slab.head},
                                first_channel());
  }

  const typename F::Params& params_;
  typename F::SharedMemory& shared_;
  int warp_;
  unsigned finished_ = 0;  // items whose softmax is
  hw::RingReader<F::kQueryStages> queries_;
  hw::RingReader<F::kKeyStages> keys_;
  hw::RingReader<F::kKeyStages> keys_to_score_;
  hw::RingReader<F::kKeyStages> values_;
  hw::RingReader<F::kBitStages> bits_;

  typename F::ScoreProduct score_product_;
  hw::Accumulator<F::kKeys> scores_;  // [rows, keys]; then their weights
  typename F::OutputProduct output_;
  Hidden hidden_{};
  Exponent exponent_{};
  typename F::OutputProduct::Softmax softmax_;
  RowPair correction_{};
  OnlineSoftmax::Totals totals_{};
  LargestScores largest_;
  float to_exponent_ = 0;  // of a paged item, whose keys have a scale of their own
  bool is_plain_ = true;   // the modifiers leave the item's inner steps alone
};

}  // namespace tilesieve::attn::sm90
