// What a math warpgroup of the backward kernel does in a step. It works on transposed tiles, a key
// to a row, so that the weights and their gradients feed the products for dV and dK straight from
// registers.
#pragma once

#include "attention/common/row_numbers.cuh"
#include "attention/common/tile_bits.cuh"
#include "attention/sm90/backward/layout.cuh"
#include "attention/sm90/backward/staging.cuh"
#include "attention/sm90/backward/step_modifier.cuh"

namespace tilesieve::attn::sm90 {

template <class B>
class BackwardStages {
 public:
  TS_DEVICE BackwardStages(const BackwardParams& params, typename B::SharedMemory& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        steps_(shared.queue.ring),
        keys_(shared.key_ring),
        keys_to_score_(shared.key_ring),
        values_(shared.value_ring[group() % B::kValueTiles]),
        queries_(shared.query_ring),
        d_outs_(shared.d_out_ring),
        d_scores_out_(shared.d_score_ring),
        d_scores_in_(shared.d_score_ring),
        staging_(shared, warp_),
        modifier_(params, warp_) {}

  [[nodiscard]] TS_DEVICE int group() const { return warp_.group(); }

  // Before the block's first step.
  TS_DEVICE void start(const BackwardStep& step) {
    // A tile of fewer rows than a piece of dQ still multiplies a whole piece.
    TS_UNROLL
    for (int row = B::kRows; row % kPieceSide != 0; row += kProductDepth) {
      for (auto& tile : shared_.d_scores)
        store_fragment(tile, warp_.first_key(), row, {}, hw::lane_index());
    }
    fetch_modifiers(step);
    fetch_hidden(step);
    find_hidden(step);
  }

  TS_DEVICE BackwardStep next_step() { return pop<Readers::kWarp>(shared_.queue, steps_); }

  TS_DEVICE void fetch_modifiers(const BackwardStep& step) {
    if constexpr (B::kModifies) modifier_.fetch(step);
  }

  TS_DEVICE void fetch_hidden(const BackwardStep& step) {
    // An item's intervals are the same at every step, unless its query heads have their own.
    const bool changes =
        params_.plan.has_cells() || params_.plan.mask_heads > params_.size.kv_heads;
    if (!(changes ? step.flags.partial() : step.flags.first())) return;
    hw::stamp(hw::Stage::kMask);
    hidden_source_ = Bits::fetch(params_.plan, step.mask_slice, step.rows.begin(),
                                 step.keys.begin() + warp_.first_key(), warp_.lane());
  }

  // Or the bits of the step before would hold their registers all through the loop.
  TS_DEVICE void forget_hidden() { hidden_ = {}; }

  TS_DEVICE void find_hidden(const BackwardStep& step) {
    forget_hidden();
    if (!step.flags.partial()) return;
    hw::stamp(hw::Stage::kMask);
    hidden_ = Bits::make(params_.plan, hidden_source_, step.cuts(), step.rows.begin(),
                         step.keys.begin() + warp_.first_key(), warp_.lane());
  }

  TS_DEVICE void await_queries(StepFlags flags) {
    hw::stamp(hw::Stage::kWaitForOperands);
    if (flags.first()) keys_to_score_.wait_filled();
    queries_.wait_filled();
  }

  // scores = K Q^T - lse / scale. Under a soft cap or modifiers, lse has to wait.
  TS_DEVICE void start_scores(StepFlags flags) {
    hw::stamp(hw::Stage::kQk);
    start_with_terms<B::kHeadDim>(
        scores_, shared_.keys[keys_to_score_.stage()].rows_from(B::first_key_of(group())),
        shared_.queries[queries_.stage()],
        params_.scale.capped ? TermPickers::kNeither : TermPickers::kLse);
    if (flags.last()) keys_to_score_.skip();
  }

  // d_p = V dO^T - delta. Under modifiers, delta has to wait.
  TS_DEVICE void start_d_p(StepFlags flags) {
    stamp_detail(hw::Stage::kWeightGradients);
    if (flags.first()) values_.wait_filled();
    const auto& d_outs = shared_.d_outs[d_outs_.wait_filled()];
    start_with_terms<B::kValueDim>(d_p_, shared_.values[group() % B::kValueTiles][0].rows_from(0),
                                   d_outs, TermPickers::kDelta);
  }

  // With both products under way, makes P and dS. Returns the next step.
  TS_DEVICE BackwardStep differentiate(StepFlags flags) {
    await_scores<1>();
    const BackwardStep next = next_step();
    await_d_p(flags);
    center();
    exponentiate_late();
    apply_weights(flags);
    return next;
  }

  // S and dP.
  TS_DEVICE void await_products(hw::Site site = {}) {
    hw::wgmma_wait<0>(site);
    hw::pin(scores_, d_p_);
    hw::stamp(hw::Stage::kSoftmax);
  }

  // Whether `apply_soft_cap` must come before `differentiate_at_once`.
  [[nodiscard]] TS_DEVICE bool caps_apart() const { return !B::kModifies && params_.scale.capped; }

  TS_DEVICE void apply_soft_cap() {
    if (!caps_apart()) return;
    params_.scale.cap(scores_);
    finish_soft_cap();
  }

  // Makes P and dS in one basic block, where the other arithmetic fills the exponentials' gaps.
  TS_DEVICE void differentiate_at_once(StepFlags flags) {
    values_.release_after_wgmma_if(flags.last());
    if constexpr (!B::kModifies) {
      exponentiate();
      multiply_by_weights();
      round_to_operands();
    } else if (modifier_.is_dropout_alone()) {
      modifier_.differentiate_with_dropout(scores_, d_p_, row_numbers());
      round_to_operands();
    } else if (modifier_.has_fetched_bias()) {
      modifier_.differentiate_with_bias(scores_, d_p_, row_numbers());
      round_to_operands();
    } else {
      if (params_.scale.capped) params_.scale.cap(scores_);
      center();
      exponentiate_late();
      multiply_by_weights();
      round_to_operands();
    }
  }

  // Follows `differentiate_at_once`, and so masks the rounded numbers.
  TS_DEVICE void hide(StepFlags flags) {
    if (!flags.partial()) return;
    hidden_.for_each([&](int i) {
      const std::uint32_t other_half = i % 2 == 0 ? 0xFFFF0000 : 0xFFFF;
      weights_[i / 8][i / 2 % 4] &= other_half;
      d_scores_[i / 8][i / 2 % 4] &= other_half;
    });
  }

  // Sends P, times the soft cap's derivative, to the dK warpgroup. That has read the step before's,
  // since it has shared that step's dS.
  TS_DEVICE void pass_weights(StepFlags flags) {
    await_scores<0>();
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_p_[i] = 1;
    exponentiate_late();
    release_query_stage();
    apply_weights(flags);
    store_quads(d_p_, own_weights(), hw::kWarpgroupSize);
    hw::arrive(shared_.weights.written);
    stamp_gradients(hw::Stage::kKeyGradients);
  }

  TS_DEVICE void take_weights(StepFlags flags) {
    await_d_p(flags);
    center();
    d_outs_.release_after_wgmma();
    if (flags.last()) keys_to_score_.skip();
    hw::wait(shared_.weights.written, weights_parity_);
    weights_parity_ ^= 1;
    scores_ = load_quads<Scores>(own_weights(), hw::kWarpgroupSize);
    apply_weights(flags);
  }

  // Each warpgroup's dQ needs the other's dS.
  TS_DEVICE void share_d_scores() {
    stamp_detail(hw::Stage::kWaitForReaders);
    d_scores_out_.acquire();
    store_d_scores();
    hw::fence_async_shared();
    d_scores_out_.publish_as_warp();
  }

  TS_DEVICE void await_d_scores() {
    stamp_gradients(hw::Stage::kWaitForShare);
    d_scores_in_.wait_filled();
  }

  TS_DEVICE void store_d_scores() {
    auto& tile = shared_.d_scores[d_scores_out_.stage()];
    stamp_detail(hw::Stage::kStore);
    const int lane = warp_.lane();
    TS_UNROLL
    for (int step = 0; step < kRowSteps; ++step) {
      const auto& words = d_scores_[step];
      store_fragment(tile, warp_.first_key(), step * kProductDepth,
                     {words[0], words[1], words[2], words[3]}, lane);
    }
  }

  // Where the warpgroups' turns order dS, and not its ring.
  TS_DEVICE void fence_d_scores() {
    hw::fence_async_shared();
    d_scores_out_.skip();
  }

  // dV += P^T dO
  TS_DEVICE void start_value_gradients(StepFlags flags) {
    stamp_detail(hw::Stage::kKeyGradients);
    if constexpr (B::Pipeline::kSplitsProducts) d_outs_.wait_filled();
    const auto d_outs = shared_.d_outs[d_outs_.stage()].columns_from(0);
    hw::pin(d_values_, weights_);
    hw::start_product<kRowSteps>(d_values_, weights_, d_outs, !flags.first());
  }

  // dK += dS^T Q
  TS_DEVICE void start_key_gradients(StepFlags flags) {
    const auto queries = shared_.queries[queries_.stage()].columns_from(0);
    hw::pin(d_keys_, d_scores_);
    // Survives "skip wgmma_fence": an earlier fence covers these registers, but ptxas wants one.
    hw::start_product<kRowSteps>(d_keys_, d_scores_, queries, !flags.first());
  }

  // The same from the shared dS, which frees its registers for a piece of dQ.
  TS_DEVICE void start_key_gradients_from_shared(StepFlags flags) {
    const auto d_scores =
        shared_.d_scores[d_scores_in_.stage()].rows_from(B::first_key_of(group()));
    const auto queries = shared_.queries[queries_.stage()].columns_from(0);
    hw::pin(d_keys_);
    // Survives "skip wgmma_fence": as above.
    hw::start_product<kRowSteps>(d_keys_, d_scores, queries, !flags.first());
  }

  // With no product under way.
  TS_DEVICE void pin_key_gradients() { hw::pin(d_keys_, d_values_); }

  TS_DEVICE void release_d_outs() {
    hw::pin(d_values_, weights_);
    d_outs_.release_after_wgmma();
  }

  TS_DEVICE void release_queries() {
    hw::pin(d_keys_);
    if constexpr (B::Pipeline::kDScoresInRegisters) hw::pin(d_scores_);
    release_query_stage();
  }

  // A piece of dQ = dS K.
  TS_DEVICE void start_query_gradients(int piece) {
    const auto& d_scores = shared_.d_scores[d_scores_in_.stage()];
    stamp_gradients(hw::Stage::kQueryGradients);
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
    if constexpr (B::Pipeline::kUsesDScoreRing) {
      d_scores_in_.release_after_wgmma();
    } else {
      d_scores_in_.skip();
    }
    keys_.release_after_wgmma_if(flags.last());
  }

  TS_DEVICE void hand_over_piece(StepFlags flags) {
    if (!BackwardStep::has_share(flags)) return;
    await_staging();
    stage_piece(flags);
  }
  // The same in two parts.
  TS_DEVICE void await_staging() { staging_.await_empty(); }
  TS_DEVICE void stage_piece(StepFlags flags) {
    staging_.stage_piece(d_queries_, flags, params_.gradient_scale);
    stamp_gradients(hw::Stage::kKeyGradients);
  }
  TS_DEVICE void hand_over_d_keys(StepFlags flags) {
    staging_.hand_over(d_keys_, flags, params_.gradient_scale);
  }
  TS_DEVICE void hand_over_d_values(StepFlags flags) { staging_.hand_over(d_values_, flags, 1); }

 private:
  using Element = typename B::Element;
  using Scores = hw::Accumulator<B::kRows>;
  using Bits = KeyBits<B::kRows>;
  static constexpr int kRowSteps = B::kRows / kProductDepth;

  static TS_DEVICE void stamp_gradients(hw::Stage detail) {
    hw::stamp(hw::kTracesDetail ? detail : hw::Stage::kGradients);
  }

  [[nodiscard]] TS_DEVICE SharedRowNumbers row_numbers() const {
    return {hw::address_of(shared_.terms[queries_.stage()]), warp_.lane()};
  }
  [[nodiscard]] TS_DEVICE auto modified() const { return modifier_.keys(row_numbers()); }

  TS_DEVICE void release_query_stage(hw::Site site = {}) {
    if constexpr (B::kModifies) {
      queries_.release_as_warp(site);
    } else {
      queries_.release_after_wgmma(site);
    }
  }

  template <int kDepth, class KeySide, class RowSide>
  TS_DEVICE void start_with_terms(Scores& product, const KeySide& keys, const RowSide& rows,
                                  TermPickers::Pick pick, hw::Site site = {}) {
    const auto right = rows.rows_from(0);
    hw::wgmma_fence(site);
    TS_UNROLL
    for (int step = 0; step < kDepth / kProductDepth; ++step) {
      hw::wgmma(product, keys[step], right[step], step > 0, site);
    }
    if constexpr (B::kModifies) {
      hw::wgmma_commit(site);
    } else {
      add_terms(product, pick, site);
    }
  }

  TS_DEVICE void add_terms(Scores& product, TermPickers::Pick pick, hw::Site site = {}) {
    hw::wgmma(product, shared_.pickers.operand(pick), shared_.terms[queries_.stage()].operand(),
              true, site);
    hw::wgmma_commit(site);
  }

  TS_DEVICE void exponentiate() {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      scores_[i] = hw::saturate(hw::exp2(scores_[i] * params_.scale.to_exponent));
    }
  }

  // With both products done: the cap's slope goes into the gradient, and lse is subtracted at last.
  TS_DEVICE void finish_soft_cap() {
    TS_UNROLL
    for (int i = 0; i < Scores::kSize; ++i) d_p_[i] *= hw::fma(-scores_[i], scores_[i], 1);
    if constexpr (!B::kModifies) {
      hw::pin(scores_);
      hw::wgmma_fence();
      add_terms(scores_, TermPickers::kLse);
      hw::wgmma_wait<0>();
      hw::pin(scores_);
    }
  }

  // With both products done, makes the weights that had to wait.
  TS_DEVICE void exponentiate_late() {
    if (params_.scale.capped) {
      finish_soft_cap();
      if constexpr (!B::kModifies) exponentiate();
    }
    if constexpr (B::kModifies) modified().weigh(scores_);
  }

  // Makes the weights P, unless a soft cap or modifiers have to wait for dP.
  template <int kLaterProducts>
  TS_DEVICE void await_scores(hw::Site site = {}) {
    hw::wgmma_wait<kLaterProducts>(site);
    hw::pin(scores_);
    hw::stamp(hw::Stage::kSoftmax);
    if (params_.scale.capped) {
      params_.scale.cap(scores_);
    } else if constexpr (!B::kModifies) {
      exponentiate();
    }
  }

  TS_DEVICE void await_d_p(StepFlags flags) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWeightGradients : hw::Stage::kSoftmax);
    hw::wgmma_wait<0>();
    hw::pin(d_p_);
    stamp_detail(hw::Stage::kScoreGradients);
    values_.release_after_wgmma_if(flags.last());
  }

  TS_DEVICE void center() {
    if constexpr (B::kModifies) modified().center(d_p_);
  }

  // dS = P (dP - delta)
  TS_DEVICE void multiply_by_weights() {
    if constexpr (B::kModifies) {
      modified().differentiate(scores_, d_p_);
    } else {
      TS_UNROLL
      for (int i = 0; i < Scores::kSize; ++i) d_p_[i] *= scores_[i];
    }
  }

  TS_DEVICE void apply_weights(StepFlags flags) {
    multiply_by_weights();
    // Last of all, since a hidden key may hold values so large that either is infinite.
    if (flags.partial()) hidden_.for_each([&](int i) { scores_[i] = d_p_[i] = 0; });
    round_to_operands();
  }

  TS_DEVICE void round_to_operands() {
    round_to_fragments(scores_, weights_);
    round_to_fragments(d_p_, d_scores_);
  }

  [[nodiscard]] TS_DEVICE hw::SharedAddress own_weights() const {
    return hw::address_of(
        shared_.weights.quads[0][warp_.in_group() * hw::kWarpSize + warp_.lane()]);
  }

  const BackwardParams& params_;
  typename B::SharedMemory& shared_;
  MathWarp<B> warp_;
  hw::RingReader<kBackwardQueueDepth> steps_;
  hw::RingReader<B::kKeyStages> keys_;
  hw::RingReader<B::kKeyStages> keys_to_score_;
  hw::RingReader<1> values_;
  hw::RingReader<B::kQueryStages> queries_;
  hw::RingReader<B::kDOutStages> d_outs_;
  hw::RingWriter<B::kDScoreStages> d_scores_out_;
  hw::RingReader<B::kDScoreStages> d_scores_in_;
  GradientStaging<B> staging_;
  StepModifier<B> modifier_;
  int weights_parity_ = 0;

  typename Bits::Source hidden_source_{};
  Bits hidden_;
  Scores scores_;                                 // [keys, rows]
  Scores d_p_;                                    // [keys, rows]
  Fragments<Element, B::kRows> weights_;          // [keys, rows]
  Fragments<Element, B::kRows> d_scores_;         // [keys, rows]
  typename GradientStaging<B>::Piece d_queries_;  // [rows, head dim]
  hw::Accumulator<B::kHeadDim> d_keys_;           // [keys, head dim]
  hw::Accumulator<B::kValueDim> d_values_;        // [keys, value dim]
};

}  // namespace tilesieve::attn::sm90
