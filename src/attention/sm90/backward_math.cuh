// The backward kernel's math warpgroups. They work on transposed tiles, a key to a row, so that the
// weights and their gradients feed the products for dV and dK straight from registers.
#pragma once

#include <cstdint>

#include "attention/common/tile_bits.cuh"
#include "attention/sm90/backward_layout.cuh"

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
        unfinished_steps_(shared.queue.ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(shared.value_ring),
        queries_(shared.query_ring),
        d_outs_(shared.d_out_ring),
        d_scores_out_(shared.d_score_ring),
        d_scores_in_(shared.d_score_ring),
        pieces_(shared.piece_ring[group()]) {}

  // One pipeline runs through all of the block's work items.
  TS_DEVICE void run() {
    if (B::kLateShares && next_step().flags.stop()) return;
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
  using RowValues = hw::Array<Quad, kRowSteps>;  // one for each of the thread's columns

  // The registers hold a piece of dQ only once dV and dK are done.
  TS_DEVICE void run_in_order(StepFlags step) {
    while (!step.stop()) {
      start_scores(step);
      const BackwardStep next = differentiate(step);
      share_d_scores();
      start_value_gradients(step);
      start_key_gradients(step);
      fetch_hidden(next);
      finish_rows();
      TS_NO_UNROLL
      for (int piece = group(); piece < B::kPieces; piece += kBackwardGroups) {
        const bool last_piece = piece + kBackwardGroups >= B::kPieces;
        start_query_gradients(piece);
        await_query_gradients<0>();
        if (last_piece) release_keys(step);
        hand_over(step, piece, last_piece && step.last());
      }
      unfinished_steps_.release_after_wgmma();
      find_hidden(next);
      step = next.flags;
    }
  }

  // A warpgroup's two pieces of dQ leave during dK and during the next scores. That gives the
  // writer time to empty the slabs between them.
  TS_DEVICE void run_with_split_channels(StepFlags step) {
    static_assert(B::kPieces == 2 * kBackwardGroups);
    const int second_piece = group() + kBackwardGroups;
    start_scores(step);
    for (;;) {
      const BackwardStep next = differentiate(step);
      share_d_scores();
      start_value_gradients(step);
      start_query_gradients(group());
      start_key_gradients(step);
      hw::wgmma_wait<2>();
      release_d_outs();
      await_query_gradients<1>();
      hand_over(step, group(), false);
      hw::wgmma_wait<0>();
      release_queries();
      start_query_gradients(second_piece);
      fetch_hidden(next);
      find_hidden(next);
      await_query_gradients<0>();
      release_keys(step);
      // After an item's last step, the next keys are still on their way.
      if (step.last()) hand_over(step, second_piece, true);
      if (next.flags.stop()) return;
      start_scores(next.flags);
      if (!step.last()) hand_over(step, second_piece, false);
      unfinished_steps_.release_after_wgmma();
      step = next.flags;
    }
  }

  // A warpgroup issues its five products in one burst, and differentiates during the other's. Its
  // piece of dQ is the step before's, whose dS the other warpgroup has long since shared. Both
  // leave during the products for dV and dK: all others keep shared memory fully busy.
  TS_DEVICE void run_with_late_shares(StepFlags step) {
    start_scores(step);
    BackwardStep next = differentiate(step);
    fetch_hidden(next);
    start_value_gradients(step);
    start_key_gradients(step);
    share_d_scores();
    find_hidden(next);
    hand_over({BackwardStep::kNoShare}, group(), step.last());
    unfinished_steps_.release_after_wgmma();
    finish_rows();

    while (!next.flags.stop()) {
      const StepFlags previous = step;
      step = next.flags;
      start_scores(step);
      next = differentiate(step);
      fetch_hidden(next);
      start_query_gradients(group());
      start_value_gradients(step);
      start_key_gradients(step);
      share_d_scores();
      find_hidden(next);
      await_query_gradients<2>();
      release_keys(previous);
      hand_over(previous, group(), step.last());
      unfinished_steps_.release_after_wgmma();
      finish_rows();
    }

    start_query_gradients(group());
    await_query_gradients<0>();
    hand_over(step, group(), false);
  }

  [[nodiscard]] TS_DEVICE int lane() const {
    return B::kLateShares ? hw::opaque(lane_) & (hw::kWarpSize - 1) : late_lane();
  }
  [[nodiscard]] TS_DEVICE int group() const { return warp_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int warp_in_group() const { return warp_ % hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int group_key() const {
    return B::kSplitChannels ? 0 : group() * kWarpgroupRows;
  }
  [[nodiscard]] TS_DEVICE int warp_key() const { return group_key() + warp_in_group() * kWarpRows; }
  [[nodiscard]] TS_DEVICE int group_channel(int width) const {
    return B::kSplitChannels ? group() * width : 0;
  }

  // A tile of fewer rows than a piece of dQ still multiplies a whole piece.
  TS_DEVICE void clear_spare_rows() {
    TS_UNROLL
    for (int row = B::kRows; row % B::kPieceSide != 0; row += kProductDepth) {
      for (auto& tile : shared_.d_scores)
        store_fragment(tile, warp_key(), row, {}, hw::lane_index());
    }
  }

  // A step stays in the queue until it is finished, so registers need hold only its flags.
  [[nodiscard]] TS_DEVICE BackwardStep step_at(int stage, hw::Site site = {}) const {
    return hw::load_shared<BackwardStep>(hw::address_of(shared_.queue.entries[stage]), site);
  }

  TS_DEVICE BackwardStep next_step() {
    stamp_detail(hw::Stage::kWaitForStep);
    const BackwardStep step = step_at(steps_.wait_filled());
    steps_.skip();
    return step;
  }

  TS_DEVICE void fetch_hidden(const BackwardStep& step) {
    hidden_source_ = {};
    if (!step.flags.partial()) return;
    hw::stamp(hw::Stage::kMask);
    hidden_source_ = Bits::fetch(params_.plan, step.mask_slice, step.row_block * B::kRows,
                                 step.key_tile * B::kKeys + warp_key());
  }

  TS_DEVICE void find_hidden(const BackwardStep& step) {
    hidden_ = {};
    if (!step.flags.partial()) return;
    hw::stamp(hw::Stage::kMask);
    hidden_ = Bits::make(params_.plan, hidden_source_, step.row_block * B::kRows,
                         step.key_tile * B::kKeys + warp_key());
  }

  // scores = K Q^T
  TS_DEVICE void start_scores(StepFlags flags) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (flags.first()) keys_to_score_.wait_filled();
    const auto queries = shared_.queries[queries_.wait_filled()].rows_from(0);
    hw::stamp(hw::Stage::kQk);
    hw::start_product<B::kHeadDim / kProductDepth>(
        scores_, shared_.keys[keys_to_score_.stage()].rows_from(group_key()), queries, false);
    if (flags.last()) keys_to_score_.skip();
  }

  // wgmma keeps shared memory so busy that a load takes 300 cycles. So each comes well before its
  // use.
  [[nodiscard]] TS_DEVICE RowValues fetch_statistic(int which, hw::Site site = {}) const {
    constexpr int kQuadBytes = sizeof(Quad);
    const hw::SharedAddress lane_quads =
        hw::address_of(shared_.statistics[queries_.stage()]) + lane() % 4 * kQuadBytes;
    RowValues values;
    TS_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      values[step] =
          hw::load_shared<Quad>(lane_quads + (which * kRowSteps + step) * 4 * kQuadBytes, site);
    }
    return values;
  }

  TS_DEVICE void fetch_lses() { lses_ = fetch_statistic(0); }

  static TS_DEVICE float of_element(const RowValues& values, int i) {
    return values[i / 8][i % 8 / 4 * 2 + i % 2];
  }

  // With the scores under way, makes the weights P and the scores' gradient P (V dO^T - delta).
  // Returns the next step.
  TS_DEVICE BackwardStep differentiate(StepFlags flags) {
    stamp_detail(hw::Stage::kWeightGradients);
    if (flags.first()) values_.wait_filled();
    const auto d_outs = shared_.d_outs[d_outs_.wait_filled()].rows_from(0);
    Scores d_weights;
    // Survives "skip wgmma_fence": nothing has touched d_weights, but ptxas wants the fence.
    hw::start_product<B::kValueDim / kProductDepth>(
        d_weights, shared_.values[0].rows_from(group_key()), d_outs, false);
    fetch_lses();

    const ScoreScale& scale = params_.scale;
    const auto exponent = [&](int i) {
      return hw::fma(scores_[i], scale.to_exponent, -of_element(lses_, i));
    };
    hw::wgmma_wait<1>();
    hw::pin(scores_);
    hw::stamp(hw::Stage::kSoftmax);
    RowValues deltas;
    if (scale.capped) {
      scale.cap(scores_);
      deltas = fetch_statistic(1);
    } else {
      TS_UNROLL
      for (int i = 0; i < Scores::kSize; ++i) scores_[i] = exponent(i);
      hw::pin(scores_);
      deltas = fetch_statistic(1);
      TS_UNROLL
      for (int i = 0; i < Scores::kSize; ++i) scores_[i] = hw::exp2(scores_[i]);
    }
    const BackwardStep next = next_step();

    stamp_detail(hw::Stage::kWeightGradients);
    hw::wgmma_wait<0>();
    hw::pin(d_weights);
    stamp_detail(hw::Stage::kScoreGradients);
    if (flags.last()) values_.release_after_wgmma();
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_weights[i] -= of_element(deltas, i);
    if (scale.capped) {
      fetch_lses();
      TS_UNROLL
      for (int i = 0; i < Scores::kSize; ++i) {
        d_weights[i] *= hw::fma(-scores_[i], scores_[i], 1);
        scores_[i] = hw::exp2(exponent(i));
      }
    }
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_weights[i] *= scores_[i];
    // Last of all, since a hidden key may hold values so large that either is infinite.
    if (flags.partial()) hidden_.for_each([&](int i) { scores_[i] = d_weights[i] = 0; });
    round_to_fragments(scores_, weights_);
    round_to_fragments(d_weights, d_scores_);
    return next;
  }

  // Each warpgroup's dQ needs the other's dS.
  TS_DEVICE void share_d_scores() {
    stamp_detail(hw::Stage::kWaitForReaders);
    auto& tile = shared_.d_scores[d_scores_out_.acquire()];
    stamp_detail(hw::Stage::kStore);
    const int lane = this->lane();
    TS_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      if (B::kSplitChannels && step % kBackwardGroups != group()) continue;
      const auto& words = d_scores_[step];
      store_fragment(tile, warp_key(), step * kProductDepth,
                     {words[0], words[1], words[2], words[3]}, lane);
    }
    hw::fence_async_shared();
    d_scores_out_.publish_as_warp();
  }

  // dV += P^T dO
  TS_DEVICE void start_value_gradients(StepFlags flags) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kKeyGradients : hw::Stage::kGradients);
    const auto d_outs =
        shared_.d_outs[d_outs_.stage()].columns_from(group_channel(B::kValueChannels));
    hw::pin(d_values_, weights_);
    hw::start_product<kRowSteps>(d_values_, weights_, d_outs, !flags.first());
  }

  // dK += dS^T Q
  TS_DEVICE void start_key_gradients(StepFlags flags) {
    const auto queries =
        shared_.queries[queries_.stage()].columns_from(group_channel(B::kKeyChannels));
    hw::pin(d_keys_, d_scores_);
    // Survives "skip wgmma_fence": an earlier fence covers these registers, but ptxas wants one.
    hw::start_product<kRowSteps>(d_keys_, d_scores_, queries, !flags.first());
  }

  TS_DEVICE void finish_rows() {
    hw::wgmma_wait<0>();
    release_d_outs();
    release_queries();
  }

  TS_DEVICE void release_d_outs() {
    hw::pin(d_values_, weights_);
    d_outs_.release_after_wgmma();
  }

  // The lanes have met in share_d_scores since they read the statistics.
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
    d_scores_in_.release_after_wgmma();
    if (flags.last()) keys_.release_after_wgmma();
  }

  // Passes a piece of the oldest unfinished step's dQ to the writer, or finishes it. If an item has
  // ended, its dK and dV borrow the slab on the way.
  TS_DEVICE void hand_over(StepFlags flags, int piece, bool item_ended) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForReaders : hw::Stage::kAdd);
    pieces_.acquire();
    if (BackwardStep::closes(flags) || item_ended) {
      hw::stamp(hw::Stage::kStore);
      const auto& oldest = unfinished_steps_;
      if (BackwardStep::closes(flags)) close_query_gradients(step_at(oldest.stage()), piece);
      if (item_ended)
        store_key_gradients(step_at((B::kLateShares ? oldest.ahead() : oldest).stage()));
    }
    stamp_detail(hw::Stage::kAdd);
    if (BackwardStep::adds(flags)) {
      const hw::SharedAddress slab = lane_slab();
      TS_UNROLL
      for (int i = 0; i < Piece::kSize; i += 4) {
        hw::store_shared(slab + i * kElementPitch, Quad{d_queries_[i], d_queries_[i + 1],
                                                        d_queries_[i + 2], d_queries_[i + 3]});
      }
    }
    pieces_.publish_as_warp();
  }

  // A slab holds a warp's registers, in quads.
  static constexpr int kElementPitch = hw::kWarpSize * sizeof(float);
  [[nodiscard]] TS_DEVICE hw::SharedAddress lane_slab() const {
    return hw::address_of(shared_.slabs[warp_]) + lane() * static_cast<int>(sizeof(Quad));
  }

  TS_DEVICE void close_query_gradients(const BackwardStep& step, int piece) {
    const int block_row = step.row_block * B::kRows;
    const mask::Range rows{block_row + B::piece_row(piece) + warp_in_group() * kWarpRows,
                           min_of(block_row + B::kRows, params_.size.q_len)};
    const mask::Range columns{B::piece_column(piece), params_.size.head_dim};
    if (step.follows()) {
      hw::wait(shared_.sum_loaded[group()], sums_loaded_);
      sums_loaded_ ^= 1;
      const int loaded = rows.empty() ? 0 : columns.size() / 2;
      const hw::SharedAddress slab = lane_slab();
      TS_UNROLL
      for (int i = 0; i < Piece::kSize; i += 4) {
        const Quad sum = i < loaded ? hw::load_shared<Quad>(slab + i * kElementPitch) : Quad{};
        TS_UNROLL
        for (int j = 0; j < 4; ++j) d_queries_[i + j] += sum[j];
      }
      hw::sync_warp();
    }
    store(d_queries_, params_.gradient_scale, params_.d_q, step.batch, step.head, rows, columns);
  }

  TS_DEVICE void store_key_gradients(const BackwardStep& step) {
    const mask::Range keys{step.key_tile * B::kKeys + warp_key(), params_.size.kv_len};
    hw::wgmma_wait<0>();
    hw::pin(d_values_, d_keys_);
    store(d_values_, 1, params_.d_v, step.batch, step.kv_head, keys,
          {group_channel(B::kValueChannels), params_.size.value_dim});
    d_values_ = {};
    store(d_keys_, params_.gradient_scale, params_.d_k, step.batch, step.kv_head, keys,
          {group_channel(B::kKeyChannels), params_.size.head_dim});
    d_keys_ = {};
  }

  // Stores this warp's rows at the start of `rows` and `columns`, as far as those reach.
  template <int kColumns>
  TS_DEVICE void store(const hw::Accumulator<kColumns>& values, float factor, const Operand& to,
                       int batch, int head, mask::Range rows, mask::Range columns) {
    store_rows<Element>(values, {factor, factor}, shared_.slabs[warp_],
                        {to.row<Element>(batch, rows.begin, head) + columns.begin, to.row_stride,
                         rows.end - rows.begin, columns.end - columns.begin});
  }

  const BackwardParams& params_;
  typename B::SharedMemory& shared_;
  int warp_;
  // Through a shuffle, or ptxas would read the slow special register again at each use.
  int lane_ = hw::shuffle_xor(hw::lane_index() ^ 1, 1);
  hw::RingReader<kBackwardQueueDepth> steps_;
  hw::RingReader<kBackwardQueueDepth> unfinished_steps_;
  hw::RingReader<B::kKeyStages> keys_;
  hw::RingReader<B::kKeyStages> keys_to_score_;
  hw::RingReader<1> values_;
  hw::RingReader<B::kQueryStages> queries_;
  hw::RingReader<B::kDOutStages> d_outs_;
  hw::RingWriter<B::kDScoreStages> d_scores_out_;
  hw::RingReader<B::kDScoreStages> d_scores_in_;
  hw::RingWriter<1> pieces_;
  int sums_loaded_ = 0;  // the parity of sum_loaded's phase

  typename Bits::Source hidden_source_;
  Bits hidden_;
  RowValues lses_;
  Scores scores_;                                // [keys, rows]
  Fragments<Element, B::kRows> weights_;         // [keys, rows]
  Fragments<Element, B::kRows> d_scores_;        // [keys, rows]
  Piece d_queries_;                              // [rows, head dim]
  hw::Accumulator<B::kKeyChannels> d_keys_;      // [keys, head dim]
  hw::Accumulator<B::kValueChannels> d_values_;  // [keys, value dim]
};

}  // namespace tilesieve::attn::sm90
