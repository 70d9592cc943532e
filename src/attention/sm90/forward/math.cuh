// The forward kernel's math warpgroups. Each owns 64 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/ping_pong.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
class ForwardMath {
 public:
  // `warp` counts through the math warps.
  TS_DEVICE ForwardMath(const ForwardParams& params, typename F::SharedMemory& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        queries_(shared.query_ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(shared.value_ring),
        bits_(shared.bit_ring),
        output_(shared.output_scratch) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps weigh the next step's scores, even if those are another item's.
  // The loop turns just after both products have started, where its branches cost nothing.
  TS_DEVICE void run() {
    ForwardSteps<Readers::kWarp> steps(shared_.queue);
    const PingPong<F::kMathGroups> turns(group());

    ForwardStep step{};               // its PV is under way
    ForwardStep next = steps.next();  // its QK is
    await_queries(next);
    keys_to_score_.wait_filled();
    start_scores(next);
    hw::wgmma_commit();  // stands for a PV

    for (bool opening = true;; opening = false) {
      const ForwardStep after = steps.next();
      fetch_bits(next.flags);
      if (step.flags.last()) finish_softmax(step);

      // Most steps are whole tiles inside an item that shift no row. They take one branch.
      const bool is_inner = next.flags.bits == 0 && !params_.scale.capped;
      await_scores(next.flags);
      if (is_inner && softmax_.keeps_shifts(score_product_.bounds(scores_), exponent_,
                                            output_.weight_range())) {
        weigh([&](int i) { return score_product_.score(scores_, i); }, /*opening=*/false);
        output_.carry_on(false, correction_);
      } else {
        const bool shifted = follow_maximum(next.flags);
        weigh([&](int i) { return scores_[i]; }, opening);
        if (step.flags.last()) {
          store_output(step);
        } else if (!opening) {
          output_.carry_on(shifted, correction_);
        }
        if (after.flags.stop()) {
          step = next;
          break;
        }
        await_queries(after);
      }

      hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForTurn : hw::Stage::kQk);
      turns.take();
      stamp_detail(hw::Stage::kQk);
      start_scores(after);
      step = next;
      next = after;
      values_.wait_filled();
      start_output(step.flags);
      turns.pass();
    }

    hw::stamp(hw::Stage::kPv);
    values_.wait_filled();
    start_output(step.flags);
    finish_softmax(step);
    hw::wgmma_wait<0>();
    output_.pin();
    store_output(step);
    await_sent_rows();
    hw::stamp(hw::Stage::kEnd);
  }

 private:
  using Element = typename F::Element;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_row() const { return warp_ * kWarpRows; }

  TS_DEVICE void await_queries(const ForwardStep& step) {
    if (step.flags.first()) {
      hw::stamp(hw::Stage::kQk);
      const auto& tile = shared_.queries[queries_.wait_filled()];
      if constexpr (F::kQueriesInRegisters) {
        score_product_.hold_queries(params_, step, tile, first_row());
        queries_.release_as_warp();
      }
    }
  }

  // scores = Q K^T
  TS_DEVICE void start_scores(const ForwardStep& step) {
    const auto& keys = shared_.keys[keys_to_score_.stage()];
    keys_to_score_.skip();
    if constexpr (F::kQueriesInRegisters) {
      score_product_.start(scores_, keys, step.key_tile);
    } else {
      score_product_.start(scores_, shared_.queries[queries_.stage()], group(), keys);
    }
  }

  TS_DEVICE void fetch_bits(StepFlags flags) {
    if (!flags.partial()) return;
    hw::stamp(hw::Stage::kWaitForMask);
    held_bits_ = shared_.bits[bits_.wait_filled()].load(warp_);
    bits_.release_as_warp();
    hw::stamp(hw::Stage::kQk);
  }

  TS_DEVICE void await_scores(StepFlags flags) {
    exponent_ = score_product_.exponent(params_);
    hw::wgmma_wait<1>();
    hw::stamp(hw::Stage::kSoftmax);
    score_product_.pin(scores_);
    keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && flags.last()) queries_.release_after_wgmma();
  }

  // Returns whether the output needs `correction_`.
  TS_DEVICE bool follow_maximum(StepFlags flags) {
    exponent_ = score_product_.finish(params_, scores_);
    if (flags.partial()) {
      // Sums that ptxas could fold or share would become selects, which are slow beside wgmma.
      F::Bits::for_each(held_bits_, warp_, [&](int i, std::uint32_t is_hidden) {
        hw::set_to_sum_if(is_hidden, scores_[i], params_.scale.hidden, static_cast<float>(i + 1));
      });
    }
    return softmax_.follow_maximum(scores_, exponent_, output_.weight_range(), correction_);
  }

  // The early keys fit beside the last step's PV. With that done, weights are rounded into its
  // registers between the remaining exponentials.
  template <class Score>
  TS_DEVICE void weigh(Score score, bool opening) {
    softmax_.template weigh<0, F::kEarlyKeys>(scores_, score, exponent_);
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
    softmax_.template weigh<F::kEarlyKeys, F::kKeys>(scores_, score, exponent_);
    output_.take_weights(scores_);
  }

  // output += weights V
  TS_DEVICE void start_output(StepFlags flags) {
    output_.start(shared_.values[values_.stage()], flags.first());
  }

  TS_DEVICE void finish_softmax(const ForwardStep& step) {
    const float sink =
        params_.sinks == nullptr ? -kInfinity : hw::load_global(params_.sinks + step.head);
    totals_ = softmax_.finish(sink);
    softmax_.reset();

    // The first two lanes of each quad store one row each.
    const int lane = hw::lane_index();
    const int row = first_row() + lane / 4 + lane % 2 * 8;
    if (params_.lse.data != nullptr && lane % 4 < 2 && row < step.row_count) {
      const int shift = params_.out_shift;
      hw::store_global(params_.lse.row<float>(step.out_batch, (step.first_row + row) >> shift,
                                              step.head + packed_head(row, shift)),
                       lane % 2 == 0 ? totals_.lse[0] : totals_.lse[1]);
    }
  }

  TS_DEVICE void store_output(const ForwardStep& step) {
    hw::stamp(hw::Stage::kStore);
    send_rows<Element>(
        output_.finish(params_, step, totals_.sum), totals_.normaliser, shared_.staging[warp_],
        params_.out_map,
        corner(step.out_batch, step.first_row + first_row(), step.head, params_.out_shift));
  }

  const ForwardParams& params_;
  typename F::SharedMemory& shared_;
  int warp_;
  hw::RingReader<F::kQueryStages> queries_;
  hw::RingReader<F::kKeyStages> keys_;
  hw::RingReader<F::kKeyStages> keys_to_score_;
  hw::RingReader<F::kKeyStages> values_;
  hw::RingReader<F::kBitStages> bits_;

  typename F::ScoreProduct score_product_;
  hw::Accumulator<F::kKeys> scores_;  // [rows, keys]; then their weights
  typename F::OutputProduct output_;
  typename F::Bits::Held held_bits_{};
  Exponent exponent_{};
  RunningSoftmax softmax_;
  RowPair correction_{};
  RunningSoftmax::Totals totals_{};
};

}  // namespace tilesieve::attn::sm90
