// Brings a warp's part of a 16-bit bias through shared memory, a step ahead and in whole sectors.
// Straight from memory, a thread can load only two keys at once, and then waits for them.
#pragma once

#include <cstdint>

#include "attention/score/pairs.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

// All of these are for a whole warp.
template <class Element, int kKeys>
class BiasStaging {
 public:
  [[nodiscard]] static TS_DEVICE bool suits(const PairModifier& modifier, int first_key) {
    return modifier.bias_in_chunks() && first_key % kChunkKeys == 0;
  }

  // Keys past the end arrive as zeros.
  TS_DEVICE void fetch(const PairModifier& modifier, const RowPairs& pairs, int lane) {
    TS_UNROLL
    for (int line = 0; line < 2; ++line) {
      const Element* const from = modifier.bias.at<Element>(
          {pairs.batch, pairs.heads[line], min_of(pairs.lines[line], modifier.last_row()),
           pairs.first_key});
      TS_UNROLL
      for (int part = 0; part < kKeys / (4 * kChunkKeys); ++part) {
        // Neighbouring rows take different halves of a panel, and so of the banks.
        const int column = (part / 2 * 8 + (lane % 8 ^ part % 2 * 4)) * kChunkKeys;
        hw::copy_async(tile_.at(lane / 4 + 8 * line, column), from + column,
                       pairs.first_key + column <= modifier.last_key());
      }
    }
    hw::commit_copies();
  }

  // Adds what was fetched last.
  TS_DEVICE void add_to(hw::Accumulator<kKeys>& scores, const PairModifier& modifier, int lane) {
    hw::wait_copies<0>();
    hw::sync_warp();
    TS_UNROLL
    for (int column = 0; column < kKeys; column += 16) {
      const auto words = hw::load_matrices(tile_.at(lane % 16, column + lane / 16 * 8));
      TS_UNROLL
      for (int word = 0; word < 4; ++word)
        modifier.add_bias_word<Element>(scores, column / 4 + word, words[word]);
    }
    hw::sync_warp();
  }

 private:
  static constexpr int kChunkKeys = sizeof(Chunk) / sizeof(Element);

  hw::Tile<Element, kWarpRows, kKeys> tile_;
};

}  // namespace tilesieve::attn::sm90
