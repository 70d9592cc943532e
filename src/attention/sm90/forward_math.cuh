// The forward kernel's math warpgroups. Each owns 64 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/sm90/forward_layout.cuh"
#include "attention/sm90/softmax.cuh"

namespace tilesieve::attn::sm90 {

// The warpgroups issue their products in rotation, so that one's softmax runs while the tensor
// cores work for another. Named barrier 1 + g is warpgroup g's turn.
template <int kGroups, bool kOn>
class TensorCoreTurns {
 public:
  TS_DEVICE explicit TensorCoreTurns(int group, hw::Site site = {}) : group_(group) {
    if (group == kGroups - 1) pass(site);
  }
  TS_DEVICE void take(hw::Site site = {}) const {
    if (kOn) hw::named_barrier_sync(1 + group_, kPair, site);
  }
  TS_DEVICE void pass(hw::Site site = {}) const {
    if (kOn) hw::named_barrier_arrive(1 + (group_ + 1) % kGroups, kPair, site);
  }

 private:
  static constexpr int kPair = 2 * hw::kWarpgroupSize;
  int group_;
};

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
        bits_(shared.bit_ring) {}

  // One pipeline runs through all of the block's work items: while the tensor cores add a step's
  // values to the output, the warps weigh the next step's scores, even if those are another item's.
  TS_DEVICE void run() {
    StepReader queue(shared_.queue);
    const TensorCoreTurns<F::kMathGroups, F::kTakeTurns> turns(group());

    ForwardStep step = queue.pop_as_warp();
    await_operands(step.flags);
    start_scores();
    hw::wgmma_wait<0>();
    weigh_scores(step.flags);
    round_to_fragments(scores_, weights_);

    for (ForwardStep next = queue.pop_as_warp(); !next.flags.stop(); next = queue.pop_as_warp()) {
      await_operands(next.flags);
      turns.take();
      start_scores();
      start_output(step.flags);
      turns.pass();
      if (step.flags.last()) finish_softmax(step);

      hw::wgmma_wait<1>();
      const bool shifted = weigh_scores(next.flags);

      // Survives "skip wait": it only steers the compiler, and the next pop waits again.
      if (F::kHold) queue.await();
      hw::wgmma_wait<0>();
      release_values();
      round_to_fragments(scores_, weights_);
      if (step.flags.last()) {
        store_output(step);
      } else if (shifted) {
        scale_rows(output_, correction_);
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
  static constexpr int kScoreSteps = F::kHeadDim / kProductDepth;

  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_row() const { return warp_ * kWarpRows; }

  TS_DEVICE void await_operands(StepFlags flags) {
    if (flags.first()) {
      const auto& tile = shared_.queries[queries_.wait_filled()];
      if constexpr (F::kQueriesInRegisters) {
        const int lane = hw::lane_index();
        TS_UNROLL
        for (int k = 0; k < kScoreSteps; ++k) {
          const auto words =
              hw::load_matrices(tile.at(first_row() + lane % 16, 16 * k + lane / 16 * 8));
          TS_UNROLL
          for (int word = 0; word < 4; ++word) held_queries_[k][word] = words[word];
        }
        queries_.release_as_warp();
      }
    }
    keys_.wait_filled();
  }

  // scores = Q K^T
  TS_DEVICE void start_scores() {
    const auto keys = shared_.keys[keys_.stage()].rows_from(0);
    if constexpr (F::kQueriesInRegisters) {
      hw::pin(held_queries_);
      hw::start_product<kScoreSteps>(scores_, held_queries_, keys, false);
    } else {
      const auto queries = shared_.queries[queries_.stage()].rows_from(group() * kWarpgroupRows);
      hw::start_product<kScoreSteps>(scores_, queries, keys, false);
    }
  }

  // Returns whether the output needs `correction_`.
  TS_DEVICE bool weigh_scores(StepFlags flags) {
    hw::pin(scores_);
    keys_.release_after_wgmma();
    if (!F::kQueriesInRegisters && flags.last()) queries_.release_after_wgmma();
    if (params_.scale.capped) params_.scale.cap(scores_);
    if (flags.partial()) {
      const auto held = shared_.bits[bits_.wait_filled()].load(warp_);
      F::Bits::hide(scores_, held);
      bits_.release_as_warp();
    }
    const bool shifted = softmax_.weigh(scores_, params_.scale.to_exponent, correction_);
    hw::pin(scores_);
    return shifted;
  }

  // output += weights V
  TS_DEVICE void start_output(StepFlags flags) {
    const auto values = shared_.values[values_.wait_filled()].columns_from(0);
    hw::pin(output_, weights_);
    hw::start_product<F::kKeys / kProductDepth>(output_, weights_, values, !flags.first());
  }

  TS_DEVICE void release_values() {
    hw::pin(output_, weights_);
    values_.release_after_wgmma();
  }

  TS_DEVICE void finish_softmax(const ForwardStep& step) {
    const float sink =
        params_.sinks == nullptr ? -kInfinity : hw::load_global(params_.sinks + step.head);
    const RunningSoftmax::Totals totals = softmax_.finish(sink);
    softmax_.reset();
    normaliser_ = totals.normaliser;

    // The first two lanes of each quad store one row each.
    const int lane = hw::lane_index();
    const int row = first_row() + lane / 4 + lane % 2 * 8;
    if (params_.lse.data != nullptr && lane % 4 < 2 && row < step.row_count) {
      hw::store_global(params_.lse.row<float>(step.out_batch, step.first_row + row, step.head),
                       lane % 2 == 0 ? totals.lse[0] : totals.lse[1]);
    }
  }

  TS_DEVICE void store_output(const ForwardStep& step) {
    const Operand& out = params_.out;
    store_rows<Element>(output_, normaliser_, shared_.staging, first_row(),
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

  Fragments<Element, F::kHeadDim> held_queries_;  // [rows, head dim], if kQueriesInRegisters
  hw::Accumulator<F::kKeys> scores_;              // [rows, keys]
  Fragments<Element, F::kKeys> weights_;          // [rows, keys]
  hw::Accumulator<F::kValueDim> output_;          // [rows, value dim]
  RunningSoftmax softmax_;
  RowPair correction_{};
  RowPair normaliser_{};
};

}  // namespace tilesieve::attn::sm90
