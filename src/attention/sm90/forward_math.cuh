// The forward kernel's math warpgroups. Each owns 64 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/sm90/forward_layout.cuh"
#include "attention/sm90/turns.cuh"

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
        values_(shared.value_ring),
        bits_(shared.bit_ring),
        output_(shared.output_scratch) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps weigh the next step's scores, even if those are another item's.
  TS_DEVICE void run() {
    ForwardSteps<Readers::kWarp> steps(shared_.queue);
    const TensorCoreTurns<F::kMathGroups> turns(group());

    ForwardStep step = steps.next();
    await_queries(step);
    keys_.wait_filled();
    hw::stamp(hw::Stage::kQk);
    start_scores(step);
    fetch_bits(step.flags);
    hw::wgmma_wait<0>();
    begin_weights(step.flags);
    finish_weights();

    for (ForwardStep next = steps.next(); !next.flags.stop();) {
      await_queries(next);
      keys_.wait_filled_with(values_);
      hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForTurn : hw::Stage::kQk);
      turns.take();
      if (hw::kTracesDetail) hw::stamp(hw::Stage::kQk);
      start_scores(next);
      start_output(step.flags);
      turns.pass();
      fetch_bits(next.flags);
      if (step.flags.last()) finish_softmax(step);

      hw::wgmma_wait<1>();
      const bool shifted = begin_weights(next.flags);
      // Its branch ends the basic block, or ptxas would move the wait above the exponentials.
      const ForwardStep after = steps.next();
      if (kStampsPv) hw::stamp(hw::Stage::kPv);
      hw::wgmma_wait<0>();
      if (kStampsPv) hw::stamp(hw::Stage::kSoftmax);
      release_values();
      finish_weights();
      if (step.flags.last()) {
        store_output(step);
      } else {
        output_.carry_on(shifted, correction_);
      }
      step = next;
      next = after;
    }

    hw::stamp(hw::Stage::kPv);
    values_.wait_filled();
    start_output(step.flags);
    finish_softmax(step);
    hw::wgmma_wait<0>();
    release_values();
    store_output(step);
    await_sent_rows();
    hw::stamp(hw::Stage::kEnd);
  }

 private:
  using Element = typename F::Element;
  // Where all exponentials come before the wait for PV, that wait is as short as its stamps.
  static constexpr bool kStampsPv = hw::kTracesDetail || F::kEarlyKeys < F::kKeys;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_row() const { return warp_ * kWarpRows; }

  TS_DEVICE void await_queries(const ForwardStep& step) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (step.flags.first()) {
      const auto& tile = shared_.queries[queries_.wait_filled()];
      if constexpr (F::kQueriesInRegisters) {
        score_product_.hold_queries(params_, step, tile, first_row());
        queries_.release_as_warp();
      }
    }
  }

  // scores = Q K^T
  TS_DEVICE void start_scores(const ForwardStep& step) {
    const auto& keys = shared_.keys[keys_.stage()];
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

  // As much as fits beside the last step's PV. Returns whether the output needs `correction_`.
  TS_DEVICE bool begin_weights(StepFlags flags) {
    hw::stamp(hw::Stage::kSoftmax);
    keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && flags.last()) queries_.release_after_wgmma();
    exponent_ = score_product_.finish(params_, scores_);
    if (flags.partial()) F::Bits::hide(scores_, held_bits_, warp_);
    const bool shifted =
        softmax_.follow_maximum(scores_, exponent_, output_.weight_range(), correction_);
    softmax_.template weigh<0, F::kEarlyKeys>(scores_, exponent_);
    hw::pin(scores_);
    return shifted;
  }

  // With PV done, weights are rounded into its registers between the remaining exponentials.
  TS_DEVICE void finish_weights() {
    softmax_.template weigh<F::kEarlyKeys, F::kKeys>(scores_, exponent_);
    output_.take_weights(scores_);
  }

  // output += weights V
  TS_DEVICE void start_output(StepFlags flags) {
    output_.start(shared_.values[values_.stage()], flags.first());
  }

  TS_DEVICE void release_values() {
    output_.pin();
    values_.release_after_wgmma();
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
      hw::store_global(params_.lse.row<float>(step.out_batch, step.first_row + row, step.head),
                       lane % 2 == 0 ? totals_.lse[0] : totals_.lse[1]);
    }
  }

  TS_DEVICE void store_output(const ForwardStep& step) {
    hw::stamp(hw::Stage::kStore);
    send_rows<Element>(output_.finish(params_, step, totals_.sum), totals_.normaliser,
                       shared_.staging[warp_], params_.out_map,
                       corner(step.out_batch, step.first_row + first_row(), step.head));
  }

  const ForwardParams& params_;
  typename F::SharedMemory& shared_;
  int warp_;
  hw::RingReader<F::kQueryStages> queries_;
  hw::RingReader<F::kKeyStages> keys_;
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
