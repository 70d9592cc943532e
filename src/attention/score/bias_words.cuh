// The quick way to a 16-bit bias: two neighbouring keys to a load.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/score/modifiers.hpp"
#include "attention/work.cuh"
#include "hw/hints.cuh"

namespace tilesieve::attn {

// A thread holds two lines of a tile, and two of every eight columns. Lines are rows in the forward
// pass and keys in the backward pass. Either may lie past the end.
template <mask::Axis kLines>
struct Pairs {
  int batch;
  hw::Array<int, 2> heads;
  hw::Array<int, 2> lines;
  int first_column;  // the thread's
  int first_key;     // the tile's
};

using RowPairs = Pairs<mask::Axis::kRows>;
using KeyPairs = Pairs<mask::Axis::kKeys>;

// Word w belongs to elements 2w and 2w + 1 of the scores; where lines are keys, once the warp has
// transposed it. All of these are for a whole warp.
template <mask::Axis kLines, int kColumns>
class BiasWords {
 public:
  // `last` are the call's last row and key.
  TS_DEVICE BiasWords(const ScoreModifiers& modifiers, const hw::Array<int, 2>& last,
                      const Pairs<kLines>& pairs)
      : modifiers_(modifiers), last_(last), pairs_(pairs) {}

  [[nodiscard]] TS_DEVICE bool exist() const {
    // The vote tells the compiler that all lanes agree.
    return hw::warp_any(modifiers_.bias_in_pairs & (modifiers_.bias.dtype != DType::kFloat32) &
                        (first_key() % 2 == 0) &
                        (first_key() + (kRows ? kColumns : kWarpRows) - 1 <= last_[1]));
  }

  // Calls use(w, word) for each. A large bias comes from memory, so the next step's, which are most
  // often the next columns, start on their way.
  template <class Use>
  TS_DEVICE void load(Use use) const {
    const int key = first_key() + lane_ % 4 * 2;
    if constexpr (kRows) {
      const int ahead = min_of(kColumns + lane_ % 4 * (kColumns / 4), last_[1] - key);
      TS_UNROLL
      for (int line = 0; line < 2; ++line) {
        const std::uint16_t* const first = at(line, min_of(pairs_.lines[line], last_[0]), key);
        TS_UNROLL
        for (int column = 0; column < kColumns; column += 8)
          use(column / 4 + line, word_at(first + column));
        hw::prefetch(first + ahead);
      }
    } else {
      const auto* const top = reinterpret_cast<const std::byte*>(hw::opaque(at(0, 0, key)));
      const auto stride = static_cast<unsigned>(modifiers_.bias.strides[2] * sizeof(std::uint16_t));
      const auto row_at = [&](int down) {
        const unsigned row = min_of(pairs_.first_column - lane_ % 4 * 2 + down, last_[0]);
        return reinterpret_cast<const std::uint16_t*>(top + std::size_t{row} * stride);
      };
      TS_UNROLL
      for (int word = 0; word < kColumns / 4; ++word)
        use(word, word_at(row_at(word / 2 * 8 + lane_ / 4) + word % 2 * 8));
      TS_UNROLL
      for (int down = kColumns; down < 2 * kColumns; down += hw::kWarpSize)
        hw::prefetch(row_at(down + lane_));
    }
  }

 private:
  static constexpr bool kRows = kLines == mask::Axis::kRows;

  // The warp's.
  [[nodiscard]] TS_DEVICE int first_key() const {
    return kRows ? pairs_.first_key : pairs_.lines[0] - lane_ / 4;
  }
  [[nodiscard]] TS_DEVICE const std::uint16_t* at(int line, int row, int key) const {
    return modifiers_.bias.template at<std::uint16_t>({pairs_.batch, pairs_.heads[line], row, key});
  }
  static TS_DEVICE std::uint32_t word_at(const std::uint16_t* two) {
    return hw::load_constant(reinterpret_cast<const std::uint32_t*>(two));
  }

  const ScoreModifiers& modifiers_;
  const hw::Array<int, 2>& last_;
  const Pairs<kLines>& pairs_;
  int lane_ = late_lane();
};

}  // namespace tilesieve::attn
