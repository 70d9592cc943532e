// A partial tile's mask as one bit a pair, arranged as the math warps hold their scores. Spare
// warps make the bits, so that hiding a score costs one instruction whatever the mask.
#pragma once

#include <cstdint>

#include "attention/common/scores.cuh"
#include "attention/common/work.cuh"
#include "hw/hw.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn {

// Both of the following read the mask without branches, so that all loads are in flight together.

// The intervals of several keys. A key past the end gets the last key's.
template <int kCount, class KeyAt>
TS_DEVICE hw::Array<mask::HiddenRows, kCount> load_hidden_rows(const mask::Plan& plan, int slice,
                                                               KeyAt key_at) {
  hw::Array<mask::HiddenRows, kCount> runs{};
  if (plan.has_intervals()) {
    const mask::HiddenRows* keys = plan.hidden + std::int64_t{slice} * plan.kv_len;
    TS_UNROLL
    for (int k = 0; k < kCount; ++k) {
      runs[k] = hw::load_constant(keys + min_of(key_at(k), plan.kv_len - 1));
    }
  }
  return runs;
}

// Plan::hidden_bits for several keys of one cell, but only up to the end of `row`'s word.
template <int kCount, class KeyAt>
TS_DEVICE hw::Array<std::uint32_t, kCount> load_cell_bits(const mask::Plan& plan, int slice,
                                                          int row, KeyAt key_at) {
  const std::uint32_t* const first = plan.cells.word_of(slice, key_at(0), row);
  hw::Array<std::uint32_t, kCount> words;
  TS_UNROLL
  for (int k = 0; k < kCount; ++k) {
    words[k] = hw::load_constant(first + (key_at(k) - key_at(0))) >> (row & (mask::kWordRows - 1)) |
               plan.hidden_bits({}, key_at(k), row);
  }
  return words;
}

// The tile is cut into patches of 32 rows by 32 keys, one word for each lane. Two math warps share
// a patch, a half word each; there, bit 8r + k is the lane's row r and its k-th key in the patch.
template <int kRows, int kKeys>
class TileBits {
 public:
  static constexpr int kSide = 32;
  static constexpr int kPatchesDown = kRows / kSide;
  static constexpr int kPatchesAcross = kKeys / kSide;
  static constexpr int kPatches = kPatchesDown * kPatchesAcross;
  static constexpr int kMakersPerPatch = 4;
  static_assert(kRows % kSide == 0 && kKeys % kSide == 0 && kPatchesAcross <= 4);

  using Words = hw::Array<std::uint32_t, 8>;
  using Held = hw::Vector<std::uint32_t, 4>;  // a word of each patch in a row of patches

  // Each maker serves the eight math lanes that hold the same eight keys.
  static TS_DEVICE Words make(const mask::Plan& plan, int slice, int first_row, int first_key,
                              int pack_shift, int maker) {
    const int patch = maker / kMakersPerPatch;
    const int row = first_row + patch / kPatchesAcross * kSide;
    const int key = first_key + patch % kPatchesAcross * kSide + maker % kMakersPerPatch * 2;
    const auto key_at = [key](int k) { return key + k / 2 * 8 + k % 2; };
    Words words;
    if (plan.has_cells()) {
      words = load_cell_bits<8>(plan, slice, row >> pack_shift, key_at);
    } else {
      const auto runs = load_hidden_rows<8>(plan, slice, key_at);
      TS_UNROLL
      for (int k = 0; k < 8; ++k) {
        words[k] = plan.hidden_bits(runs[k], key_at(k), row >> pack_shift);
      }
    }
    if (pack_shift > 0) repeat_for_heads(words, row, pack_shift, plan.q_len);
    transpose_bytes(words);
    return words;
  }

  TS_DEVICE void store(int maker, const Words& words, hw::Site site = {}) {
    const int patch = maker / kMakersPerPatch;
    TS_UNROLL
    for (int quad = 0; quad < 8; ++quad) {
      const int lane = quad * 4 + maker % kMakersPerPatch;
      hw::store_shared(word_of(patch, lane), words[quad], site);
    }
  }

  // For the math warp that holds rows 16 * warp and on.
  [[nodiscard]] TS_DEVICE Held load(int warp, hw::Site site = {}) const {
    const hw::SharedAddress at = word_of(warp / 2 * kPatchesAcross, hw::lane_index());
    Held held{};
    if constexpr (kInterleaved) {
      held = hw::load_shared<Held>(at, site);
    } else {
      TS_UNROLL
      for (int across = 0; across < kPatchesAcross; ++across) {
        held[across] = hw::load_shared<std::uint32_t>(at + 4 * kPatchWords * across, site);
      }
    }
    return held;
  }

  // Calls hide(i, is_hidden) for each element of the warp's scores. `is_hidden` is any bit, or 0.
  template <class Hide>
  static TS_DEVICE void for_each(const Held& held, int warp, Hide hide) {
    TS_UNROLL
    for (int across = 0; across < kPatchesAcross; ++across) {
      // Opaque, or the compiler would shift each bit's mask instead.
      const std::uint32_t half = hw::opaque(held[across] >> warp % 2 * 16);
      TS_UNROLL
      for (int bit = 0; bit < 16; ++bit) {
        const int i = 16 * across + bit % 8 / 2 * 4 + bit / 8 * 2 + bit % 2;
        hide(i, half & 1U << bit);
      }
    }
  }

  // From a bit for each query to a bit for each row of a tile with packed heads.
  template <int kCount>
  static TS_DEVICE void repeat_for_heads(hw::Array<std::uint32_t, kCount>& words, int first_row,
                                         int pack_shift, int q_len) {
    const int first = first_row >> pack_shift;
    const int end = min_of(((first_row + kSide - 1) >> pack_shift) + 1, q_len);
    hw::Array<std::uint32_t, kCount> repeated{};
    TS_NO_UNROLL
    for (int query = first; query < end; ++query) {
      const std::uint32_t rows = hw::ones_from(max_of((query << pack_shift) - first_row, 0)) &
                                 ~hw::ones_from(((query + 1) << pack_shift) - first_row);
      TS_UNROLL
      for (int k = 0; k < kCount; ++k)
        repeated[k] |= (words[k] >> (query - first) & 1) != 0 ? rows : 0;
    }
    words = repeated;
  }

 private:
  // Transposes each of the four 8 x 8 bit matrices that one byte of every word makes.
  static TS_DEVICE void transpose_bytes(Words& words) {
    TS_UNROLL
    for (int span = 4; span > 0; span /= 2) {
      const std::uint32_t low = span == 4 ? 0x0f0f0f0fU : span == 2 ? 0x33333333U : 0x55555555U;
      TS_UNROLL
      for (int k = 0; k < 8; ++k) {
        if ((k & span) != 0) continue;
        const std::uint32_t a = words[k];
        const std::uint32_t b = words[k + span];
        words[k] = (a & low) | (b << span & ~low);
        words[k + span] = (a >> span & low) | (b & ~low);
      }
    }
  }

  // Four patches across are interleaved, for one wide load. So that a warp of makers stores to all
  // banks, quads then trade places in odd rows of patches; otherwise each patch is padded.
  static constexpr bool kInterleaved = kPatchesAcross == 4;
  static constexpr int kPatchWords = hw::kWarpSize + (kInterleaved ? 0 : kMakersPerPatch);

  [[nodiscard]] TS_DEVICE hw::SharedAddress word_of(int patch, int lane) const {
    if constexpr (!kInterleaved) return hw::address_of(words_[patch * kPatchWords + lane]);
    const int down = patch / 4;
    return hw::address_of(words_[(down * hw::kWarpSize + (lane ^ down % 2 * 4)) * 4 + patch % 4]);
  }

  alignas(Held) hw::Shared<std::uint32_t> words_[kPatches * kPatchWords];
};

// The same for a transposed tile, where a thread holds only two keys and makes its own bits.
template <int kRows>
class KeyBits {
  // A piece must not cross from one word of a bitmap to the next.
  static constexpr int kPiece = kRows % mask::kWordRows == 0 ? mask::kWordRows : kWarpRows;
  static constexpr int kSourceWords = 4;
  static_assert(kRows / kPiece <= kSourceWords);

 public:
  // What the bits are made from: two keys' intervals, or pieces of their bitmaps.
  using Source = hw::Array<std::uint32_t, 2 * kSourceWords>;

  // Nothing here waits for a load. `first_row` is a multiple of kRows; `first_key` is the warp's.
  static TS_DEVICE Source fetch(const mask::Plan& plan, int slice, int first_row, int first_key,
                                int lane) {
    const int key = first_key + lane / 4;
    Source source{};
    if (plan.has_cells()) {
      TS_UNROLL
      for (int piece = 0; piece < kRows / kPiece; ++piece) {
        const std::uint32_t* word = plan.cells.word_of(slice, key, first_row + piece * kPiece);
        source[piece] = hw::load_constant(word);
        source[kSourceWords + piece] = hw::load_constant(word + 8);
      }
    } else {
      const auto runs = load_hidden_rows<2>(plan, slice, [key](int k) { return key + 8 * k; });
      TS_UNROLL
      for (int k = 0; k < 2; ++k) {
        source[k * kSourceWords] = runs[k].first.begin;
        source[k * kSourceWords + 1] = runs[k].first.end;
        source[k * kSourceWords + 2] = runs[k].second.begin;
        source[k * kSourceWords + 3] = runs[k].second.end;
      }
    }
    return source;
  }

  // Most tiles have one cut, and pay for that alone.
  static TS_DEVICE KeyBits make(const mask::Plan& plan, const Source& source, mask::Cuts cuts,
                                int first_row, int first_key, int lane) {
    const int row = first_row + lane % 4 * 2;
    KeyBits bits{};
    // hidden(k, top) has a bit for each row from the lane's first in the piece at `top`.
    const auto add = [&](auto hidden) {
      TS_UNROLL
      for (int i = 0; i < 2 * kRows / kPiece; ++i) {
        const int k = i % 2;
        const int top = i / 2 * kPiece;
        // Of every eight rows, the lane holds two.
        const std::uint32_t held = (hidden(k, top) & 0x03030303U >> (32 - kPiece)) << top % 32;
        bits.words_[top / 64] |= held << (top / 32 % 2 * 4 + k * 2);
      }
    };
    const auto add_run = [&](int first_word) {
      hw::keep_branch();
      add([&](int k, int top) {
        const int at = k * kSourceWords + first_word;
        return mask::Plan::bits_of({static_cast<int>(source[at]), static_cast<int>(source[at + 1])},
                                   row + top);
      });
    };
    if (cuts.by(mask::Cuts::kBand)) {
      hw::keep_branch();
      add([&](int k, int top) {
        return plan.hidden_bits({}, first_key + lane / 4 + 8 * k, row + top);
      });
    }
    if (cuts.by(mask::Cuts::kFirstRun)) add_run(0);
    if (cuts.by(mask::Cuts::kSecondRun)) add_run(2);
    if (cuts.by(mask::Cuts::kCells)) {
      hw::keep_branch();
      add([&](int k, int top) {
        return source[k * kSourceWords + top / kPiece] >> ((row + top) & (mask::kWordRows - 1));
      });
    }
    return bits;
  }

  // Calls hide(i) for each hidden element of the thread's accumulator.
  template <class Hide>
  TS_DEVICE void for_each(Hide hide) const {
    // In the order of the bits, which the compiler then moves to predicates a byte at a time.
    TS_UNROLL
    for (int bit = 0; bit < 32 * kWords; ++bit) {
      const int i = bit / 32 * 32 + bit / 4 % 2 * 16 + bit / 8 % 4 * 4 + bit % 4;
      if (i < kRows / 2 && (words_[bit / 32] & 1U << bit % 32) != 0) hide(i);
    }
  }

 private:
  static constexpr int kWords = ceil_div(kRows, 64);
  hw::Array<std::uint32_t, kWords> words_;
};

}  // namespace tilesieve::attn
