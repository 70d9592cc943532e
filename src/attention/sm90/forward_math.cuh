// The forward kernel's math warpgroups. Each owns 64 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/sm90/forward_layout.cuh"
#include "attention/sm90/softmax.cuh"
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
    StepReader queue(shared_.queue);
    const TensorCoreTurns<F::kMathGroups> turns(group());

    ForwardStep step = queue.pop_as_warp();
    await_operands(step);
    start_scores();
    hw::wgmma_wait<0>();
    weigh_scores(step);
    output_.take_weights(scores_);

    for (ForwardStep next = queue.pop_as_warp(); !next.flags.stop(); next = queue.pop_as_warp()) {
      await_operands(next);
      turns.take();
      start_scores();
      start_output(step.flags);
      turns.pass();
      if (step.flags.last()) finish_softmax(step);

      hw::wgmma_wait<1>();
      const bool shifted = weigh_scores(next);

      // Ends the basic block: ptxas would move the wait for PV up, above the exponentials.
      // Survives "skip wait": it only steers the compiler, and the next pop waits again.
      if (F::kWaitsLate) queue.await();
      hw::wgmma_wait<0>();
      release_values();
      output_.take_weights(scores_);
      if (step.flags.last()) {
        store_output(step);
      } else {
        hw::stamp(hw::Stage::kRescale);
        output_.carry_on(shifted, correction_);
      }
      step = next;
    }

    start_output(step.flags);
    finish_softmax(step);
    hw::wgmma_wait<0>();
    release_values();
    store_output(step);
  }

 private:
  using Element = typename F::Element;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_row() const { return warp_ * kWarpRows; }

  TS_DEVICE void await_operands(const ForwardStep& step) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (step.flags.first()) {
      const auto& tile = shared_.queries[queries_.wait_filled()];
      if constexpr (F::kQueriesInRegisters) {
        score_product_.hold_queries(params_, step, tile, first_row());
        queries_.release_as_warp();
      }
    }
    keys_.wait_filled();
  }

  // scores = Q K^T
  TS_DEVICE void start_scores() {
    hw::stamp(hw::Stage::kQk);
    const auto& keys = shared_.keys[keys_.stage()];
    if constexpr (F::kQueriesInRegisters) {
      score_product_.start(scores_, keys);
    } else {
      score_product_.start(scores_, shared_.queries[queries_.stage()], group(), keys);
    }
  }

  // Returns whether the output needs `correction_`.
  TS_DEVICE bool weigh_scores(const ForwardStep& step) {
    hw::stamp(hw::Stage::kSoftmax);
    keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && step.flags.last()) queries_.release_after_wgmma();
    const Exponent exponent = score_product_.finish(params_, step, scores_);
    if (step.flags.partial()) {
      const auto held = shared_.bits[bits_.wait_filled()].load(warp_);
      F::Bits::hide(scores_, held);
      bits_.release_as_warp();
    }
    const bool shifted = softmax_.weigh(scores_, exponent, output_.weight_range(), correction_);
    hw::pin(scores_);
    return shifted;
  }

  // output += weights V
  TS_DEVICE void start_output(StepFlags flags) {
    hw::stamp(hw::Stage::kPv);
    output_.start(shared_.values[values_.wait_filled()], flags.first());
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
    const Operand& out = params_.out;
    store_rows<Element>(output_.finish(params_, step, totals_.sum), totals_.normaliser,
                        shared_.staging, first_row(),
                        {out.row<Element>(step.out_batch, step.first_row + first_row(), step.head),
                         out.row_stride, step.row_count - first_row(), params_.size.value_dim});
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
  RunningSoftmax softmax_;
  RowPair correction_{};
  RunningSoftmax::Totals totals_{};
};

}  // namespace tilesieve::attn::sm90
