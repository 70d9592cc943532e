// The score modifiers of a math warp's step. Dropout alone and a bias alone, the usual calls, each
// take one basic block; all others go through ModifiedKeys.
#pragma once

#include <cstdint>

#include "attention/common/modified_keys.cuh"
#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

template <class B>
class StepModifier {
 public:
  using Element = typename B::Element;
  using Scores = hw::Accumulator<B::kRows>;

  TS_DEVICE StepModifier(const BackwardParams& params, const MathWarp<B>& warp)
      : modifier_(params.modifier), warp_(warp), capped_(params.scale.capped) {}

  // A burst ahead of the step's scores. Nothing here waits for a load, each of which would go to
  // L2: the writers' acquiring loads keep emptying L1.
  TS_DEVICE void fetch(const BackwardStep& step) {
    corner_ = TileCorner::of(step);
    if constexpr (kFetchesBias) {
      const KeyPairs own = pairs();
      const auto words = modifier_.bias_words<B::kRows>(own);
      has_fetched_bias_ = is_bias_alone() && words.exist();
      if (has_fetched_bias_) words.load([&](int w, std::uint32_t word) { words_[w] = word; });
    }
    if (!has_fetched_bias_) fetch_seed();
  }

  [[nodiscard]] TS_DEVICE ModifiedKeys<Element, B::kRows> keys(SharedRowNumbers numbers) const {
    return {modifier_, pairs(), numbers, capped_ || B::Pipeline::kSplitsProducts};
  }

  [[nodiscard]] TS_DEVICE bool is_dropout_alone() const { return !capped_ & !modifier_.adds(); }
  [[nodiscard]] TS_DEVICE bool has_fetched_bias() const { return has_fetched_bias_; }

  // In these two, `scores` become what multiplied V, and `d_p` becomes dS.
  TS_DEVICE void differentiate_with_dropout(Scores& scores, Scores& d_p,
                                            SharedRowNumbers numbers) const {
    const Dropout& dropout = modifier_.dropout;
    const KeyPairs own = pairs();
    const std::uint64_t stored = std::uint64_t{words_[1]} << 32 | words_[0];
    const DropoutStream stream =
        Dropout{.seed = dropout.seed + stored}.stream(corner_.batch, corner_.head);
    const std::uint32_t first = stream.counter(own.first_column, own.lines[0]);
    for_each_pair(numbers, [&](int i, const RowNumbers& row) {
      const std::uint32_t offset =
          DropoutStream{}.counter(column_of_element(i), 8 * row_of_element(i));
      const float gain = stream.word(first + offset) < dropout.threshold ? 0 : dropout.gain;
      const float weight = weight_of(scores[i], row);
      d_p[i] = weight * hw::fma(d_p[i], gain, row.minus_delta);
      scores[i] = weight * gain;
    });
  }

  TS_DEVICE void differentiate_with_bias(Scores& scores, Scores& d_p, SharedRowNumbers numbers) {
    TS_UNROLL
    for (auto& word : words_.values) word = hw::transposed(word);
    for_each_pair(numbers, [&](int i, const RowNumbers& row) {
      const float logit = modifier_.biased(scores[i], hw::unpack<Element>(words_[i / 2])[i % 2]);
      scores[i] = weight_of(logit + row.minus_top, row);
      d_p[i] = scores[i] * (d_p[i] + row.minus_delta);
    });
  }

 private:
  // Wider heads have no registers for it.
  static constexpr bool kFetchesBias = B::kHeadDim <= 64;

  TS_DEVICE void fetch_seed() {
    const std::int64_t* const stored = modifier_.dropout.stored_seed;
    const std::uint64_t seed = stored == nullptr ? 0 : hw::load_constant(stored);
    words_ = {};  // or the last bias would hold its registers all through the loop
    words_[0] = static_cast<std::uint32_t>(seed);
    words_[1] = static_cast<std::uint32_t>(seed >> 32);
  }

  [[nodiscard]] TS_DEVICE KeyPairs pairs() const {
    return corner_.pairs(warp_.first_key(), warp_.lane());
  }
  [[nodiscard]] TS_DEVICE bool is_bias_alone() const {
    return modifier_.has_bias() & !capped_ & !modifier_.has_alibi() & !modifier_.dropout.drops();
  }
  [[nodiscard]] TS_DEVICE float weight_of(float score, const RowNumbers& row) const {
    return hw::saturate(hw::exp2(hw::fma(score, modifier_.to_exponent(), row.minus_lse)));
  }

  template <class Visit>
  static TS_DEVICE void for_each_pair(SharedRowNumbers numbers, Visit visit) {
    for_each_with_row<B::kRows>([&](int i) { return numbers.all(i); }, visit);
  }

  const PairModifier& modifier_;
  MathWarp<B> warp_;
  bool capped_;
  TileCorner corner_{};
  bool has_fetched_bias_ = false;
  // Of the bias, or else the first two of the stored seed.
  hw::Array<std::uint32_t, B::kRows / 4> words_{};
};

}  // namespace tilesieve::attn::sm90
