// The score modifiers, on the pairs that one thread holds of a tile, for both passes.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "attention/fragments.cuh"
#include "attention/problem.hpp"
#include "attention/score/alibi_terms.cuh"
#include "attention/score/bias_words.cuh"
#include "attention/score/scale.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

// Dropout's random words for a thread's two lines. Each stream starts at its first column.
template <mask::Axis kLines>
struct Draws {
  static constexpr std::uint32_t kPerColumn =
      kLines == mask::Axis::kRows ? DropoutStream::kPerKey : DropoutStream::kPerRow;

  hw::Array<DropoutStream, 2> streams;

  [[nodiscard]] TS_DEVICE Draws moved_by(int columns) const {
    const auto of = [&](int line) {
      return DropoutStream{streams[line].start + columns * kPerColumn, streams[line].salt};
    };
    return {{of(0), of(1)}};
  }

  // Calls visit(i, whether dropout removes it) for each element.
  template <int kColumns, class Visit>
  TS_DEVICE void for_each(const Dropout& dropout, Visit visit) const {
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      const DropoutStream& stream = streams[line];
      TS_UNROLL
      for (int held = 0; held < kColumns / 4; ++held) {
        const int i = held / 2 * 4 + 2 * line + held % 2;
        visit(i, stream.word(stream.start + column_of_element(i) * kPerColumn) < dropout.threshold);
      }
    }
  }
};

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
        per_slope_(-1 / to_logit_),
        bias_in_chunks_(lies_in_chunks(bias, problem.size.kv_len)) {}

  [[nodiscard]] TS_DEVICE int last_row() const { return last_[0]; }
  [[nodiscard]] TS_DEVICE int last_key() const { return last_[1]; }
  // Whether the bias has 16 bits, and its rows are whole aligned chunks.
  [[nodiscard]] TS_DEVICE bool bias_in_chunks() const { return bias_in_chunks_; }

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
        add_bias_word<Element>(scores, w,
                               kLines == mask::Axis::kRows ? word : hw::transposed(word));
      });
    } else if (bias.dtype == DType::kFloat32) {
      load_and_add<float>(scores, pairs);
    } else {
      load_and_add<Element>(scores, pairs);
    }
  }

  template <class Element, int kColumns>
  TS_DEVICE void add_bias_word(hw::Accumulator<kColumns>& scores, int w, std::uint32_t word) const {
    const auto two = hw::unpack<Element>(word);
    scores[2 * w] = biased(scores[2 * w], two[0]);
    scores[2 * w + 1] = biased(scores[2 * w + 1], two[1]);
  }

  // For scores that have had their bias.
  template <mask::Axis kLines>
  [[nodiscard]] TS_DEVICE AlibiTerms alibi_terms(const Pairs<kLines>& pairs) const {
    const Alibi::Entry entry = alibi.entry(pairs.batch, pairs.first_key);
    const int offset = kLines == mask::Axis::kRows ? -entry.offset : entry.offset;
    AlibiTerms terms;
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      terms.slopes[line] = hw::load_constant(entry.slopes + pairs.heads[line]) * per_slope_;
      terms.distances[line] = pairs.first_column + offset - pairs.lines[line];
    }
    return terms;
  }

  template <class Element, mask::Axis kLines, int kColumns>
  TS_DEVICE void add(hw::Accumulator<kColumns>& scores, const Pairs<kLines>& pairs) const {
    if (has_bias()) add_bias<Element>(scores, pairs);
    if (has_alibi()) alibi_terms(pairs).add_to(scores);
  }

  template <mask::Axis kLines>
  [[nodiscard]] TS_DEVICE Draws<kLines> draws(const Pairs<kLines>& pairs) const {
    const auto of = [&](int line) {
      const DropoutStream stream = dropout.stream(pairs.batch, pairs.heads[line]);
      return DropoutStream{kLines == mask::Axis::kRows
                               ? stream.counter(pairs.lines[line], pairs.first_column)
                               : stream.counter(pairs.first_column, pairs.lines[line]),
                           stream.salt};
    };
    return {{of(0), of(1)}};
  }

  template <int kColumns, mask::Axis kLines, class Visit>
  TS_DEVICE void for_each_draw(const Pairs<kLines>& pairs, Visit visit) const {
    draws(pairs).template for_each<kColumns>(dropout, visit);
  }

 private:
  static bool lies_in_chunks(const Strided& bias, int keys) {
    constexpr int kChunkKeys = sizeof(Chunk) / sizeof(BFloat16);
    const Strided::Index& strides = bias.strides;
    return bias.dtype != DType::kFloat32 && strides[3] == 1 &&
           reinterpret_cast<std::uintptr_t>(bias.data) % sizeof(Chunk) == 0 &&
           (strides[0] | strides[1] | strides[2] | keys) % kChunkKeys == 0;
  }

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
    const auto add_to = [&](int i, float term) { scores[i] = biased(scores[i], term); };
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
  bool bias_in_chunks_ = false;
};

}  // namespace tilesieve::attn
