// The score modifiers, on the pairs that one thread holds of a tile, for both passes.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "attention/fragments.cuh"
#include "attention/problem.hpp"
#include "attention/score/bias_words.cuh"
#include "attention/score/scale.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

class PairModifier : public ScoreModifiers {
 public:
  PairModifier() = default;

  // A bias may be too large to divide by the scale, so with one the scores become logits.
  PairModifier(const ForwardProblem& problem, const ScoreScale& scale)
      : ScoreModifiers(problem.modifiers),
        last_{problem.size.q_len - 1, problem.size.kv_len - 1},
        score_to_logit_(scale.to_exponent * kLn2),
        to_exponent_(has_bias() ? kLog2E : scale.to_exponent),
        to_logit_(has_bias() ? 1 : score_to_logit_),
        per_slope_(-1 / to_logit_) {}

  // These two are factors for scores that have had their bias.
  [[nodiscard]] TS_DEVICE float to_exponent() const { return to_exponent_; }
  [[nodiscard]] TS_DEVICE float to_logit() const { return to_logit_; }

  // For a kernel that loads the bias ahead of its scores. `pairs` must outlive the words.
  template <int kColumns>
  [[nodiscard]] TS_DEVICE auto bias_words(const KeyPairs& pairs) const {
    return BiasWords<mask::Axis::kKeys, kColumns>(*this, last_, pairs);
  }
  [[nodiscard]] TS_DEVICE float biased(float score, float term) const {
    return hw::fma(score, score_to_logit_, term);
  }

  // To scores that have had their soft cap.
  template <class Element, mask::Axis kLines, int kColumns>
  TS_DEVICE void add_bias(hw::Accumulator<kColumns>& scores, const Pairs<kLines>& pairs) const {
    const BiasWords<kLines, kColumns> words(*this, last_, pairs);
    if (words.exist()) {
      words.load([&](int w, std::uint32_t word) {
        const auto two =
            hw::unpack<Element>(kLines == mask::Axis::kRows ? word : hw::transposed(word));
        scores[2 * w] = hw::fma(scores[2 * w], score_to_logit_, two[0]);
        scores[2 * w + 1] = hw::fma(scores[2 * w + 1], score_to_logit_, two[1]);
      });
    } else if (bias.dtype == DType::kFloat32) {
      load_and_add<float>(scores, pairs);
    } else {
      load_and_add<Element>(scores, pairs);
    }
  }

  // After the bias. With `may_leave_rest`, it may return a term for each line instead of adding it.
  template <mask::Axis kLines, int kColumns>
  TS_DEVICE hw::Array<float, 2> add_alibi(hw::Accumulator<kColumns>& scores,
                                          const Pairs<kLines>& pairs,
                                          bool may_leave_rest = false) const {
    const Alibi::Entry entry = alibi.entry(pairs.batch, pairs.first_key);
    const int offset = kLines == mask::Axis::kRows ? -entry.offset : entry.offset;
    hw::Array<float, 2> slopes;
    hw::Array<float, 2> distances;  // signed, of the first column
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      slopes[line] = hw::load_constant(entry.slopes + pairs.heads[line]) * per_slope_;
      distances[line] = static_cast<float>(pairs.first_column + offset - pairs.lines[line]);
    }
    // Below the diagonal the term is linear, which halves its cost.
    if (may_leave_rest && !hw::warp_any(hw::max(distances[0], distances[1]) > -kColumns)) {
      TS_UNROLL
      for (int i = 0; i < scores.kSize; ++i) {
        const auto back = static_cast<float>(kColumns - column_of_element(i));
        scores[i] = hw::fma(back, slopes[row_of_element(i)], scores[i]);
      }
      return {(-kColumns - distances[0]) * slopes[0], (-kColumns - distances[1]) * slopes[1]};
    }
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const int line = row_of_element(i);
      const float distance = distances[line] + static_cast<float>(column_of_element(i));
      scores[i] = hw::fma(fabsf(distance), slopes[line], scores[i]);
    }
    return {};
  }

  template <class Element, mask::Axis kLines, int kColumns>
  TS_DEVICE void add(hw::Accumulator<kColumns>& scores, const Pairs<kLines>& pairs) const {
    if (has_bias()) add_bias<Element>(scores, pairs);
    if (has_alibi()) add_alibi(scores, pairs);
  }

  // Calls visit(i, whether dropout removes it) for each element.
  template <int kColumns, mask::Axis kLines, class Visit>
  TS_DEVICE void for_each_draw(const Pairs<kLines>& pairs, Visit visit) const {
    constexpr bool kRows = kLines == mask::Axis::kRows;
    constexpr std::uint32_t kPerColumn = kRows ? DropoutStream::kPerKey : DropoutStream::kPerRow;
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      const DropoutStream stream = dropout.stream(pairs.batch, pairs.heads[line]);
      const std::uint32_t first = kRows ? stream.counter(pairs.lines[line], pairs.first_column)
                                        : stream.counter(pairs.first_column, pairs.lines[line]);
      TS_UNROLL
      for (int held = 0; held < kColumns / 4; ++held) {
        const int i = held / 2 * 4 + 2 * line + held % 2;
        visit(i, stream.word(first + column_of_element(i) * kPerColumn) < dropout.threshold);
      }
    }
  }

 private:
  template <class Number>
  static TS_DEVICE float load_one(const Number* address) {
    if constexpr (std::is_same_v<Number, float>) {
      return hw::load_constant(address);
    } else {
      return hw::unpack<Number>(
          hw::load_constant(reinterpret_cast<const std::uint16_t*>(address)))[0];
    }
  }

  // A pair past either end is hidden later, and may read the last one's.
  template <class Number, mask::Axis kLines, int kColumns>
  TS_DEVICE void load_and_add(hw::Accumulator<kColumns>& scores, const Pairs<kLines>& pairs) const {
    constexpr int kAlong = kLines == mask::Axis::kRows ? 1 : 0;
    hw::Array<const Number*, 2> starts;
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      const int at = min_of(pairs.lines[line], last_[1 - kAlong]);
      starts[line] =
          bias.at<Number>({pairs.batch, pairs.heads[line], kAlong * at, (1 - kAlong) * at});
    }
    const auto add_to = [&](int i, float term) {
      scores[i] = hw::fma(scores[i], score_to_logit_, term);
    };
    if constexpr (kLines == mask::Axis::kRows && std::is_same_v<Number, float>) {
      if (bias_in_pairs && pairs.first_key % 2 == 0 && pairs.first_key + kColumns - 1 <= last_[1]) {
        TS_UNROLL
        for (int i = 0; i < scores.kSize; i += 2) {
          const auto two = hw::load_constant(reinterpret_cast<const hw::Vector<float, 2>*>(
              starts[row_of_element(i)] + pairs.first_column + column_of_element(i)));
          add_to(i, two[0]);
          add_to(i + 1, two[1]);
        }
        return;
      }
    }
    const int bytes = static_cast<int>(bias.strides[2 + kAlong]) * int{sizeof(Number)};
    TS_UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      // The branch also keeps the loads from all coming first, which would spill.
      if (kAlong == 1 && i == scores.kSize / 2 && pairs.first_key + kColumns / 2 > last_[1]) return;
      const int column = min_of(pairs.first_column + column_of_element(i), last_[kAlong]);
      const auto* const start = reinterpret_cast<const std::byte*>(starts[row_of_element(i)]);
      add_to(i, load_one(reinterpret_cast<const Number*>(start + std::int64_t{column} * bytes)));
    }
  }

  hw::Array<int, 2> last_{};  // row and key
  float score_to_logit_ = 1;
  float to_exponent_ = 1;
  float to_logit_ = 1;
  float per_slope_ = 0;
};

}  // namespace tilesieve::attn
