// The score modifiers, as one of the forward kernel's math threads applies them. A kernel that
// serves several looks for each at every step, so all its steps are edges. One that serves a single
// one has inner steps too, and keeps its rows' part of the work from an item's first step.
#pragma once

#include <bit>

#include "attention/common/modified_rows.cuh"
#include "attention/sm90/forward/layout.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
class RowModifiers {
 public:
  using Scores = hw::Accumulator<F::kKeys>;

  TS_DEVICE RowModifiers(const ForwardParams& params, typename F::SharedMemory& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  [[nodiscard]] TS_DEVICE bool has_bias() const { return uses(kBias, modifier().has_bias()); }
  [[nodiscard]] TS_DEVICE bool tracks_largest() const {
    return uses(kMaxLogit, params_.row_maxima != nullptr);
  }
  [[nodiscard]] TS_DEVICE Dropout dropout() const {
    return drops() ? modifier().dropout : Dropout{};
  }
  [[nodiscard]] TS_DEVICE bool need_edges() const {
    return kIsSingle ? has_bias() : F::kModifies && modifier().any();
  }

  // `pairs()` are those of the step.
  template <class Pairs>
  TS_DEVICE void start_item(Pairs pairs) {
    if constexpr (F::kOptions == kAlibi) {
      const RowPairs first = pairs();
      alibi_ = modifier().alibi_terms(first).moved_by(-first.first_key);
    } else if constexpr (F::kOptions == kDropout) {
      const RowPairs first = pairs();
      draws_ = modifier().draws(first).moved_by(-first.first_key);
    }
  }

  // An inner step first asks whether its scores, as they are, let the shifts stay. This completes
  // their exponent for that, and returns whether the step must be an edge after all.
  TS_DEVICE bool prepare_inner_step(int first_key, Exponent& exponent) const {
    if constexpr (F::kOptions == kAlibi) {
      const AlibiTerms terms = alibi_.moved_by(first_key);
      exponent.offset = terms.rest<F::kKeys>(modifier().to_exponent());
      return !terms.is_linear<F::kKeys>();
    } else {
      return false;
    }
  }

  TS_DEVICE void add_inside(Scores& scores) const {
    if constexpr (F::kOptions == kAlibi) alibi_.add_ramp_to(scores);
  }

  // For the next step, once the one before it has had its bias.
  template <class Pairs>
  TS_DEVICE void fetch(int first_key, Pairs pairs) const {
    if constexpr (F::kStagesBias) {
      if (Staging::suits(modifier(), first_key))
        shared_.bias[warp_].fetch(modifier(), pairs(), late_lane());
    }
  }

  // To any step's scores, after their soft cap.
  template <class Pairs>
  TS_DEVICE void add(Scores& scores, int first_key, Pairs pairs, Exponent& exponent) const {
    if constexpr ((F::kOptions & kBias) != 0)
      exponent.factor = {modifier().to_exponent(), modifier().to_exponent()};
    if (has_bias()) add_bias(scores, first_key, pairs);
    if (!uses(kAlibi, modifier().has_alibi())) return;
    // Not as a ramp: an edge may move the shifts, for which a quad's scores must be comparable.
    (kIsSingle ? alibi_.moved_by(first_key) : modifier().alibi_terms(pairs())).add_to(scores);
  }

  // After the weights have been summed.
  template <class Pairs>
  TS_DEVICE void drop(Scores& weights, int first_key, Pairs pairs) const {
    if (!drops()) return;
    drop_weights(kIsSingle ? draws_.moved_by(first_key) : modifier().draws(pairs()),
                 modifier().dropout, weights);
  }

  TS_DEVICE void drop_inside(Scores& weights, int first_key) const {
    if constexpr (F::kOptions == kDropout)
      drop_weights(draws_.moved_by(first_key), modifier().dropout, weights);
  }

 private:
  using Staging = BiasStaging<typename F::Element, F::kKeys>;
  static constexpr bool kIsSingle = std::has_single_bit(unsigned{F::kOptions});

  static TS_DEVICE bool uses(Option option, bool is_given) {
    return F::kOptions == option || ((F::kOptions & option) != 0 && is_given);
  }

  [[nodiscard]] TS_DEVICE const PairModifier& modifier() const { return params_.modifier; }
  [[nodiscard]] TS_DEVICE bool drops() const { return uses(kDropout, modifier().dropout.drops()); }

  template <class Pairs>
  TS_DEVICE void add_bias(Scores& scores, int first_key, Pairs pairs) const {
    if constexpr (F::kStagesBias) {
      if (Staging::suits(modifier(), first_key))
        return shared_.bias[warp_].add_to(scores, modifier(), late_lane());
    }
    modifier().template add_bias<typename F::Element>(scores, pairs());
  }

  const ForwardParams& params_;
  typename F::SharedMemory& shared_;
  int warp_;
  // As if the tile began at key 0.
  AlibiTerms alibi_{};
  Draws<mask::Axis::kRows> draws_{};
};

}  // namespace tilesieve::attn::sm90
