// The backward kernel's math warpgroups. They work on transposed tiles, a key to a row, so that the
// weights and their gradients feed the products for dV and dK straight from registers.
#pragma once

#include <cstdint>

#include "attention/common/tile_bits.cuh"
#include "attention/sm90/backward_layout.cuh"
#include "attention/sm90/turns.cuh"

namespace tilesieve::attn::sm90 {

template <class B>
class BackwardMath {
 public:
  // `warp` counts through the math warps.
  TS_DEVICE BackwardMath(const BackwardParams& params, typename B::SharedMemory& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        steps_(shared.queue.ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(shared.value_ring),
        queries_(shared.query_ring),
        d_outs_(shared.d_out_ring),
        d_scores_out_(shared.d_score_ring),
        d_scores_in_(shared.d_score_ring),
        tray_(shared.tray_ring[group()]) {}

  // One pipeline runs through all of the block's work items.
  TS_DEVICE void run() {
    const BackwardStep first = next_step();
    if (first.flags.stop()) return;
    clear_spare_rows();
    fetch_hidden(first);
    find_hidden(first);
    if constexpr (B::kLateShares) {
      run_with_late_shares(first.flags);
    } else if constexpr (B::kSplitChannels) {
      run_with_split_channels(first.flags);
    } else {
      run_in_order(first.flags);
    }
    hw::stamp(hw::Stage::kEnd);
  }

 private:
  using Element = typename B::Element;
  using Scores = hw::Accumulator<B::kRows>;
  using Piece = hw::Accumulator<B::kPieceSide>;
  using Bits = KeyBits<B::kRows>;
  using Quad = hw::Vector<float, 4>;
  static constexpr int kRowSteps = B::kRows / kProductDepth;

  // The registers hold a piece of dQ only once dV and dK are done.
  TS_DEVICE void run_in_order(StepFlags step) {
    while (!step.stop()) {
      await_queries(step, queries_);
      start_scores(step);
      start_weight_gradients(step);
      const BackwardStep next = differentiate(step);
      share_d_scores();
      start_value_gradients(step);
      start_key_gradients(step);
      fetch_hidden(next);
      hw::wgmma_wait<0>();
      release_d_outs();
      release_queries();
      TS_NO_UNROLL
      for (int piece = group(); piece < B::kPieces; piece += kBackwardGroups) {
        start_query_gradients(piece);
        await_query_gradients<0>();
        if (piece + kBackwardGroups >= B::kPieces) release_keys(step);
        hand_over_piece(step);
      }
      if (step.last()) hand_over_key_gradients();
      find_hidden(next);
      step = next.flags;
    }
  }

  // A warpgroup's two pieces of dQ leave during dK and during the next scores. That gives the
  // writer time to empty the tray between them.
  TS_DEVICE void run_with_split_channels(StepFlags step) {
    static_assert(B::kPieces == 2 * kBackwardGroups);
    await_queries(step, queries_);
    start_scores(step);
    for (;;) {
      start_weight_gradients(step);
      const BackwardStep next = differentiate(step);
      share_d_scores();
      start_value_gradients(step);
      start_query_gradients(group());
      start_key_gradients(step);
      hw::wgmma_wait<2>();
      release_d_outs();
      await_query_gradients<1>();
      hand_over_piece(step);
      hw::wgmma_wait<0>();
      release_queries();
      start_query_gradients(group() + kBackwardGroups);
      fetch_hidden(next);
      find_hidden(next);
      await_query_gradients<0>();
      release_keys(step);
      // After an item's last step, the next keys are still on their way.
      if (step.last()) {
        hand_over_piece(step);
        hand_over_key_gradients();
      }
      if (next.flags.stop()) return;
      await_queries(next.flags, queries_);
      start_scores(next.flags);
      if (!step.last()) hand_over_piece(step);
      step = next.flags;
    }
  }

  // A warpgroup issues its five products in one burst, and differentiates during the other's. Its
  // piece of dQ is the step before's, whose dS the other warpgroup has long since shared. Both
  // leave during the products for dK and dV: all others keep shared memory fully busy.
  TS_DEVICE void run_with_late_shares(StepFlags step) {
    const TensorCoreTurns<kBackwardGroups> turns(group());
    await_queries(step, queries_);
    start_scores(step);
    start_weight_gradients(step);
    BackwardStep next = differentiate(step);
    fetch_hidden(next);
    // Each burst makes the share of the step before, so the first needs a stand-in.
    StepFlags previous{BackwardStep::kNoShare};
    share_d_scores();

    for (;;) {
      turns.take();
      start_query_gradients(group());
      start_key_gradients(step);
      store_d_scores();
      await_query_gradients<1>();
      release_keys(previous);
      hand_over_piece(previous);
      start_value_gradients(step);
      // The next item's operands may be late, which must not hold up the other warpgroup.
      if (step.last()) turns.pass();
      publish_d_scores();
      if (next.flags.stop()) break;

      previous = step;
      step = next.flags;
      await_queries(step, queries_.ahead());
      hw::wgmma_wait<0>();
      release_queries();
      release_d_outs();
      start_scores(step);
      start_weight_gradients(step);
      if (!previous.last()) turns.pass();
      find_hidden(next);
      if (previous.last()) hand_over(d_keys_, params_.gradient_scale);
      next = differentiate(step);
      fetch_hidden(next);
      if (previous.last()) hand_over(d_values_, 1);
    }

    hw::wgmma_wait<0>();
    hw::pin(d_keys_, d_values_);
    start_query_gradients(group());
    hand_over_key_gradients();
    await_query_gradients<0>();
    hand_over_piece(step);
  }

  [[nodiscard]] TS_DEVICE int lane() const {
    return B::kLateShares ? hw::opaque(lane_) & (hw::kWarpSize - 1) : late_lane();
  }
  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int warp_in_group() const { return warp_ % hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int group_key() const { return B::first_key_of(group()); }
  [[nodiscard]] TS_DEVICE int warp_key() const { return group_key() + warp_in_group() * kWarpRows; }

  // A tile of fewer rows than a piece of dQ still multiplies a whole piece.
  TS_DEVICE void clear_spare_rows() {
    TS_UNROLL
    for (int row = B::kRows; row % B::kPieceSide != 0; row += kProductDepth) {
      for (auto& tile : shared_.d_scores)
        store_fragment(tile, warp_key(), row, {}, hw::lane_index());
    }
  }

  TS_DEVICE BackwardStep next_step() { return pop<Readers::kWarp>(shared_.queue, steps_); }

  TS_DEVICE void fetch_hidden(const BackwardStep& step) {
    // An item's intervals are the same at every step, unless its query heads have their own.
    const bool changes =
        params_.plan.has_cells() || params_.plan.mask_heads > params_.size.kv_heads;
    if (!(changes ? step.flags.partial() : step.flags.first())) return;
    hw::stamp(hw::Stage::kMask);
    hidden_source_ = Bits::fetch(params_.plan, step.mask_slice, step.row_block * B::kRows,
                                 step.key_tile * B::kKeys + warp_key(), lane());
  }

  TS_DEVICE void find_hidden(const BackwardStep& step) {
    hidden_ = {};
    if (!step.flags.partial()) return;
    hw::stamp(hw::Stage::kMask);
    hidden_ = Bits::make(params_.plan, hidden_source_, step.cuts(), step.row_block * B::kRows,
                         step.key_tile * B::kKeys + warp_key(), lane());
  }

  TS_DEVICE void await_queries(StepFlags flags, hw::RingReader<B::kQueryStages> queries) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (flags.first()) keys_to_score_.wait_filled();
    queries.wait_filled();
  }

  // scores = K Q^T - lse / scale. Under a soft cap, lse has to wait.
  TS_DEVICE void start_scores(StepFlags flags) {
    hw::stamp(hw::Stage::kQk);
    start_with_terms<B::kHeadDim>(scores_, shared_.keys[keys_to_score_.stage()],
                                  shared_.queries[queries_.stage()],
                                  params_.scale.capped ? TermPickers::kNeither : TermPickers::kLse);
    if (flags.last()) keys_to_score_.skip();
  }

  // d_weights = V dO^T - delta
  TS_DEVICE void start_weight_gradients(StepFlags flags) {
    stamp_detail(hw::Stage::kWeightGradients);
    if (flags.first()) values_.wait_filled();
    const auto& d_outs = shared_.d_outs[d_outs_.wait_filled()];
    start_with_terms<B::kValueDim>(d_weights_, shared_.values[0], d_outs, TermPickers::kDelta);
  }

  template <int kDepth, class KeySide, class RowSide>
  TS_DEVICE void start_with_terms(Scores& product, const KeySide& keys, const RowSide& rows,
                                  TermPickers::Pick pick, hw::Site site = {}) {
    const auto left = keys.rows_from(group_key());
    const auto right = rows.rows_from(0);
    hw::wgmma_fence(site);
    TS_UNROLL
    for (int step = 0; step < kDepth / kProductDepth; ++step) {
      hw::wgmma(product, left[step], right[step], step > 0, site);
    }
    add_terms(product, pick, site);
  }

  TS_DEVICE void add_terms(Scores& product, TermPickers::Pick pick, hw::Site site = {}) {
    hw::wgmma(product, shared_.pickers.operand(pick), shared_.terms[queries_.stage()].operand(),
              true, site);
    hw::wgmma_commit(site);
  }

  TS_DEVICE void weigh_scores() {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      scores_[i] = hw::exp2(scores_[i] * params_.scale.to_exponent);
    }
  }

  // With both products done. The cap's slope goes into the gradient.
  TS_DEVICE void weigh_capped_scores() {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_weights_[i] *= hw::fma(-scores_[i], scores_[i], 1);
    hw::pin(scores_);
    hw::wgmma_fence();
    add_terms(scores_, TermPickers::kLse);
    hw::wgmma_wait<0>();
    hw::pin(scores_);
    weigh_scores();
  }

  // With both products under way, makes the weights P and the scores' gradient P (dP - delta).
  // Returns the next step.
  TS_DEVICE BackwardStep differentiate(StepFlags flags) {
    hw::wgmma_wait<1>();
    hw::pin(scores_);
    hw::stamp(hw::Stage::kSoftmax);
    if (params_.scale.capped) {
      params_.scale.cap(scores_);
    } else {
      weigh_scores();
    }
    const BackwardStep next = next_step();

    stamp_detail(hw::Stage::kWeightGradients);
    hw::wgmma_wait<0>();
    hw::pin(d_weights_);
    stamp_detail(hw::Stage::kScoreGradients);
    if (flags.last()) values_.release_after_wgmma();
    if (params_.scale.capped) weigh_capped_scores();
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_weights_[i] *= scores_[i];
    // Last of all, since a hidden key may hold values so large that either is infinite.
    if (flags.partial()) hidden_.for_each([&](int i) { scores_[i] = d_weights_[i] = 0; });
    round_to_fragments(scores_, weights_);
    round_to_fragments(d_weights_, d_scores_);
    return next;
  }

  // Each warpgroup's dQ needs the other's dS.
  TS_DEVICE void share_d_scores() {
    stamp_detail(hw::Stage::kWaitForReaders);
    if (!B::kLateShares) d_scores_out_.acquire();
    store_d_scores();
    publish_d_scores();
  }

  TS_DEVICE void store_d_scores() {
    auto& tile = shared_.d_scores[d_scores_out_.stage()];
    stamp_detail(hw::Stage::kStore);
    const int lane = this->lane();
    TS_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      if (B::kSplitChannels && step % kBackwardGroups != group()) continue;
      const auto& words = d_scores_[step];
      store_fragment(tile, warp_key(), step * kProductDepth,
                     {words[0], words[1], words[2], words[3]}, lane);
    }
  }

  TS_DEVICE void publish_d_scores() {
    hw::fence_async_shared();
    d_scores_out_.publish_as_warp();
  }

  // dV += P^T dO
  TS_DEVICE void start_value_gradients(StepFlags flags) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kKeyGradients : hw::Stage::kGradients);
    const auto d_outs = shared_.d_outs[d_outs_.stage()].columns_from(
        B::first_channel_of(group(), B::kValueChannels));
    hw::pin(d_values_, weights_);
    hw::start_product<kRowSteps>(d_values_, weights_, d_outs, !flags.first());
  }

  // dK += dS^T Q
  TS_DEVICE void start_key_gradients(StepFlags flags) {
    const auto queries = shared_.queries[queries_.stage()].columns_from(
        B::first_channel_of(group(), B::kKeyChannels));
    hw::pin(d_keys_, d_scores_);
    // Survives "skip wgmma_fence": an earlier fence covers these registers, but ptxas wants one.
    hw::start_product<kRowSteps>(d_keys_, d_scores_, queries, !flags.first());
  }

  TS_DEVICE void release_d_outs() {
    hw::pin(d_values_, weights_);
    d_outs_.release_after_wgmma();
  }

  TS_DEVICE void release_queries() {
    hw::pin(d_keys_, d_scores_);
    queries_.release_after_wgmma();
  }

  // A piece of dQ = dS K.
  TS_DEVICE void start_query_gradients(int piece) {
    stamp_detail(hw::Stage::kWaitForShare);
    const auto& d_scores = shared_.d_scores[d_scores_in_.wait_filled()];
    stamp_detail(hw::Stage::kQueryGradients);
    hw::start_product<B::kKeys / kProductDepth>(
        d_queries_, d_scores.columns_from(B::piece_row(piece)),
        shared_.keys[keys_.stage()].columns_from(B::piece_column(piece)), false);
  }

  template <int kLaterProducts>
  TS_DEVICE void await_query_gradients(hw::Site site = {}) {
    hw::wgmma_wait<kLaterProducts>(site);
    hw::pin(d_queries_);
  }

  TS_DEVICE void release_keys(StepFlags flags) {
    // With late shares, that a warp has published the next dS says that it is done with this one.
    if constexpr (B::kLateShares) {
      d_scores_in_.skip();
    } else {
      d_scores_in_.release_after_wgmma();
    }
    if (flags.last()) keys_.release_after_wgmma();
  }

  // Calls fill(tray) once the writer has emptied the tray, and passes it back.
  template <class Fill>
  TS_DEVICE void load_tray(Fill fill, hw::Site site = {}) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForReaders : hw::Stage::kAdd);
    tray_.acquire(site);
    fill(shared_.trays[group()]);
    tray_.publish_as_warp(site);
  }

  // A piece of dQ leaves as a share of the running sum, or with that sum as a result.
  TS_DEVICE void hand_over_piece(StepFlags flags) {
    if (!BackwardStep::has_share(flags)) return;
    load_tray([&](auto& tray) {
      // A slab holds a warp's registers, in quads.
      constexpr int kElementPitch = hw::kWarpSize * sizeof(float);
      const int lane = this->lane();
      const hw::SharedAddress slab = hw::address_of(tray) + warp_in_group() * B::kSlabBytes +
                                     lane * static_cast<int>(sizeof(Quad));
      if (BackwardStep::adds(flags)) {
        stamp_detail(hw::Stage::kAdd);
        TS_UNROLL
        for (int i = 0; i < Piece::kSize; i += 4) {
          hw::store_shared(slab + i * kElementPitch, Quad{d_queries_[i], d_queries_[i + 1],
                                                          d_queries_[i + 2], d_queries_[i + 3]});
        }
      } else {
        hw::stamp(hw::Stage::kStore);
        Piece sums = d_queries_;
        if (BackwardStep::follows(flags)) {
          hw::wait(shared_.sum_loaded[group()], sums_loaded_);
          sums_loaded_ ^= 1;
          TS_UNROLL
          for (int i = 0; i < Piece::kSize; i += 4) {
            const auto sum = hw::load_shared<Quad>(slab + i * kElementPitch);
            TS_UNROLL
            for (int j = 0; j < 4; ++j) sums[i + j] += sum[j];
          }
          hw::sync_warp();
        }
        const float factor = params_.gradient_scale;
        stage_panel<Element>(sums, {factor, factor}, 0, tray, lane, warp_in_group() * B::kSlabRows);
      }
    });
  }

  // dK or dV, at the end of an item.
  template <int kChannels>
  TS_DEVICE void hand_over(const hw::Accumulator<kChannels>& sums, float factor) {
    TS_UNROLL
    for (int first = 0; first < kChannels; first += B::kTrayPanels * kStagedColumns) {
      load_tray([&](auto& tray) {
        hw::stamp(hw::Stage::kStore);
        const int lane = this->lane();
        TS_UNROLL
        for (int panel = 0; panel < B::kTrayPanels; ++panel) {
          if (first + panel * kStagedColumns >= kChannels) break;
          stage_panel<Element>(sums, {factor, factor}, first + panel * kStagedColumns, tray, lane,
                               panel * kWarpgroupRows + warp_in_group() * kWarpRows);
        }
      });
    }
  }

  TS_DEVICE void hand_over_key_gradients() {
    hand_over(d_keys_, params_.gradient_scale);
    hand_over(d_values_, 1);
  }

  const BackwardParams& params_;
  typename B::SharedMemory& shared_;
  int warp_;
  // Through a shuffle, or ptxas would read the slow special register again at each use.
  int lane_ = hw::shuffle_xor(hw::lane_index() ^ 1, 1);
  hw::RingReader<kBackwardQueueDepth> steps_;
  hw::RingReader<B::kKeyStages> keys_;
  hw::RingReader<B::kKeyStages> keys_to_score_;
  hw::RingReader<1> values_;
  hw::RingReader<B::kQueryStages> queries_;
  hw::RingReader<B::kDOutStages> d_outs_;
  hw::RingWriter<B::kDScoreStages> d_scores_out_;
  hw::RingReader<B::kDScoreStages> d_scores_in_;
  hw::RingWriter<1> tray_;
  int sums_loaded_ = 0;  // the parity of sum_loaded's phase

  typename Bits::Source hidden_source_{};
  Bits hidden_;
  Scores scores_;                                // [keys, rows]
  Scores d_weights_;                             // [keys, rows]
  Fragments<Element, B::kRows> weights_;         // [keys, rows]
  Fragments<Element, B::kRows> d_scores_;        // [keys, rows]
  Piece d_queries_;                              // [rows, head dim]
  hw::Accumulator<B::kKeyChannels> d_keys_;      // [keys, head dim]
  hw::Accumulator<B::kValueChannels> d_values_;  // [keys, value dim]
};

}  // namespace tilesieve::attn::sm90
