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
        values_(shared.value_ring),
        queries_(shared.query_ring),
        d_outs_(shared.d_out_ring),
        d_scores_out_(shared.d_score_ring),
        d_scores_in_(shared.d_score_ring),
        pieces_(shared.piece_ring[group()]),
        turns_(group()) {}

  // One pipeline runs through all of the block's work items. A warpgroup leaves the tensor cores
  // only while it differentiates, and the other warpgroup's turn fills that gap.
  TS_DEVICE void run() {
    BackwardStep step = next_step();
    if (step.flags.stop()) return;
    clear_spare_rows();
    fetch_hidden(step);
    find_hidden(step);
    start_scores(step.flags, keys_);
    fetch_lses();
    BackwardStep next = differentiate(step.flags);

    while (!next.flags.stop()) {
      share_d_scores();
      fetch_hidden(next);
      stamp_detail(hw::Stage::kWaitForTurn);
      turns_.take();
      start_key_gradients(step.flags);
      finish_step<B::kOverlap>(step, next);
      if (!B::kOverlap) {
        find_hidden(next);
        start_scores(next.flags, keys_);
        fetch_lses();
      }
      step = next;
      next = differentiate(step.flags);
    }
    share_d_scores();
    start_key_gradients(step.flags);
    finish_step<false>(step, {});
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
      store_fragment(shared_.d_scores, warp_key(), row, {}, hw::lane_index());
    }
  }

  static TS_DEVICE void stamp_detail(hw::Stage stage) {
    if (hw::kTracesDetail) hw::stamp(stage);
  }

  TS_DEVICE BackwardStep next_step() {
    return pop<Readers::kWarp, hw::kTracesDetail>(shared_.queue, steps_);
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
  TS_DEVICE void start_scores(StepFlags flags, hw::RingReader<B::kKeyStages> keys) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (flags.first()) keys.wait_filled();
    const auto queries = shared_.queries[queries_.wait_filled()].rows_from(0);
    hw::stamp(hw::Stage::kQk);
    hw::start_product<B::kHeadDim / kProductDepth>(
        scores_, shared_.keys[keys.stage()].rows_from(group_key()), queries, false);
  }

  // wgmma keeps shared memory so busy that a load takes 300 cycles. So each comes well before its
  // use.
  [[nodiscard]] TS_DEVICE RowValues fetch_statistic(int which, hw::Site site = {}) const {
    constexpr int kQuadBytes = sizeof(Quad);
    const hw::SharedAddress lane_quads =
        hw::address_of(shared_.statistics[queries_.stage()]) + late_lane() % 4 * kQuadBytes;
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
    hw::stamp(hw::Stage::kWeightGradients);
    if (flags.first()) values_.wait_filled();
    const auto d_outs = shared_.d_outs[d_outs_.wait_filled()].rows_from(0);
    Scores d_weights;
    // Survives "skip wgmma_fence": nothing has touched d_weights, but ptxas wants the fence.
    hw::start_product<B::kValueDim / kProductDepth>(
        d_weights, shared_.values[0].rows_from(group_key()), d_outs, false);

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
    if (flags.partial()) {
      hidden_.for_each([&](int i) { scores_[i] = d_weights[i] = 0; });
    }
    round_to_fragments(scores_, weights_);
    round_to_fragments(d_weights, d_scores_);
    return next;
  }

  // Each warpgroup's dQ needs the other's dS.
  TS_DEVICE void share_d_scores() {
    stamp_detail(hw::Stage::kWaitForReaders);
    d_scores_out_.acquire();
    stamp_detail(hw::Stage::kStore);
    const int lane = late_lane();
    TS_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      if (B::kSplitChannels && step % kBackwardGroups != group()) continue;
      const auto& words = d_scores_[step];
      store_fragment(shared_.d_scores, warp_key(), step * kProductDepth,
                     {words[0], words[1], words[2], words[3]}, lane);
    }
    hw::fence_async_shared();
    d_scores_out_.publish_as_warp();
  }

  // dV += P^T dO and dK += dS^T Q.
  TS_DEVICE void start_key_gradients(StepFlags flags) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kKeyGradients : hw::Stage::kGradients);
    const auto d_outs =
        shared_.d_outs[d_outs_.stage()].columns_from(group_channel(B::kValueChannels));
    const auto queries =
        shared_.queries[queries_.stage()].columns_from(group_channel(B::kKeyChannels));
    hw::pin(d_values_, weights_);
    // Survives "skip wgmma_commit": no wait tells this group from the next.
    hw::start_product<kRowSteps>(d_values_, weights_, d_outs, !flags.first());

    hw::pin(d_keys_, d_scores_);
    // Survives "skip wgmma_fence": the fence above covers these registers, but ptxas wants one.
    hw::start_product<kRowSteps>(d_keys_, d_scores_, queries, !flags.first());
  }

  TS_DEVICE void release_rows() {
    hw::pin(d_values_, d_keys_, weights_, d_scores_);
    d_outs_.release_after_wgmma();
    // The lanes have met in share_d_scores since they read the statistics.
    queries_.release_after_wgmma();
  }

  // Makes this warpgroup's pieces of dQ = dS K. With kStartNext, the next step's scores follow
  // them into the tensor cores without a gap.
  template <bool kStartNext>
  TS_DEVICE void finish_step(const BackwardStep& step, const BackwardStep& next) {
    Piece d_queries;
    const auto start_piece = [&](int piece) {
      stamp_detail(hw::Stage::kQueryGradients);
      hw::start_product<B::kKeys / kProductDepth>(
          d_queries, shared_.d_scores.columns_from(B::piece_row(piece)),
          shared_.keys[keys_.stage()].columns_from(B::piece_column(piece)), false);
    };
    const auto release_operands = [&] {
      d_scores_in_.release_after_wgmma();
      if (step.flags.last()) keys_.release_after_wgmma();
    };

    if constexpr (kStartNext) {
      find_hidden(next);
      stamp_detail(hw::Stage::kWaitForShare);
      d_scores_in_.wait_filled();
      start_piece(group());
      hw::wgmma_wait<1>();
      release_rows();
      start_scores(next.flags, step.flags.last() ? keys_.ahead() : keys_);
      turns_.pass();
      fetch_lses();
      hw::wgmma_wait<1>();
      hw::pin(d_queries);
      release_operands();
      hand_over<true>(step, group(), d_queries, true);
    } else {
      hw::wgmma_wait<0>();
      release_rows();
      stamp_detail(hw::Stage::kWaitForShare);
      d_scores_in_.wait_filled();
      TS_NO_UNROLL
      for (int piece = group(); piece < B::kPieces; piece += kBackwardGroups) {
        const bool last_piece = piece + kBackwardGroups >= B::kPieces;
        start_piece(piece);
        hw::wgmma_wait<0>();
        hw::pin(d_queries);
        if (last_piece) release_operands();
        hand_over<false>(step, piece, d_queries, last_piece);
      }
    }
  }

  // Passes a piece of dQ to the writer, or finishes it. dK and dV borrow the slab on the way.
  template <bool kNextStarted>
  TS_DEVICE void hand_over(const BackwardStep& step, int piece, Piece& d_queries, bool last_piece) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForReaders : hw::Stage::kAdd);
    pieces_.acquire();
    if (step.closes() || step.flags.last()) {
      hw::stamp(hw::Stage::kStore);
      if (step.closes()) close_query_gradients(step, piece, d_queries);
      if (step.flags.last() && last_piece) store_key_gradients(step);
      // Loading them again frees their registers for those stores.
      if (kNextStarted) fetch_lses();
    }
    stamp_detail(hw::Stage::kAdd);
    if (step.adds()) {
      const hw::SharedAddress slab = lane_slab();
      TS_UNROLL
      for (int i = 0; i < Piece::kSize; i += 4) {
        hw::store_shared(slab + i * kElementPitch,
                         Quad{d_queries[i], d_queries[i + 1], d_queries[i + 2], d_queries[i + 3]});
      }
    }
    pieces_.publish_as_warp();
  }

  // A slab holds a warp's registers, in quads.
  static constexpr int kElementPitch = hw::kWarpSize * sizeof(float);
  [[nodiscard]] TS_DEVICE hw::SharedAddress lane_slab() const {
    return hw::address_of(shared_.slabs[warp_]) + late_lane() * static_cast<int>(sizeof(Quad));
  }

  TS_DEVICE void close_query_gradients(const BackwardStep& step, int piece, Piece& d_queries) {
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
        for (int j = 0; j < 4; ++j) d_queries[i + j] += sum[j];
      }
      hw::sync_warp();
      // The sum need never reach memory. Each element of the warp's registers is one line of it.
      float* const sums =
          params_.workspace.query_sums(step.batch, step.head, rows.begin, columns.begin);
      if (late_lane() < loaded) hw::discard_line(sums + late_lane() * hw::kWarpSize);
    }
    store(d_queries, params_.gradient_scale, params_.d_q, step.batch, step.head, rows, columns);
  }

  TS_DEVICE void store_key_gradients(const BackwardStep& step) {
    const mask::Range keys{step.key_tile * B::kKeys + warp_key(), params_.size.kv_len};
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
  hw::RingReader<kQueueDepth> steps_;
  hw::RingReader<B::kKeyStages> keys_;
  hw::RingReader<1> values_;
  hw::RingReader<B::kQueryStages> queries_;
  hw::RingReader<B::kDOutStages> d_outs_;
  hw::RingWriter<1> d_scores_out_;
  hw::RingReader<1> d_scores_in_;
  hw::RingWriter<1> pieces_;
  TensorCoreTurns<kBackwardGroups, B::kOverlap> turns_;
  int sums_loaded_ = 0;  // the parity of sum_loaded's phase

  typename Bits::Source hidden_source_;
  Bits hidden_;
  RowValues lses_;
  Scores scores_;                                // [keys, rows]
  Fragments<Element, B::kRows> weights_;         // [keys, rows]
  Fragments<Element, B::kRows> d_scores_;        // [keys, rows]
  hw::Accumulator<B::kKeyChannels> d_keys_;      // [keys, head dim]
  hw::Accumulator<B::kValueChannels> d_values_;  // [keys, value dim]
};

}  // namespace tilesieve::attn::sm90
