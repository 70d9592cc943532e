// A partial tile's mask as one bit a pair, arranged as the math warps hold their scores. Spare
// warps make the bits, so that hiding a score costs one instruction whatever the mask.
#pragma once

#include <cstdint>

#include "attention/sm90/operands.cuh"
#include "attention/sm90/scores.cuh"
#include "hw/hw.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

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
  static_assert(kRows % kSide == 0 && kKeys % kSide == 0);

  using Words = hw::Array<std::uint32_t, 8>;
  using Held = hw::Array<std::uint32_t, kPatchesAcross>;

  // Each maker serves the eight math lanes that hold the same eight keys.
  static TS_DEVICE Words make(const mask::Plan& plan, int slice, int first_row, int first_key,
                              int pack_shift, int maker) {
    const int patch = maker / kMakersPerPatch;
    const int row = first_row + patch % kPatchesDown * kSide;
    const int key = first_key + patch / kPatchesDown * kSide + maker % kMakersPerPatch * 2;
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
    TS_UNROLL
    for (int quad = 0; quad < 8; ++quad) {
      hw::store_shared(word(maker / kMakersPerPatch, quad * 4 + maker % kMakersPerPatch),
                       words[quad], site);
    }
  }

  // The bits of the math warp that holds rows 16 * warp and on.
  [[nodiscard]] TS_DEVICE Held load(int warp, hw::Site site = {}) const {
    Held held;
    TS_UNROLL
    for (int across = 0; across < kPatchesAcross; ++across) {
      const hw::SharedAddress at = word(across * kPatchesDown + warp / 2, hw::lane_index());
      held[across] = hw::load_shared<std::uint16_t>(at + warp % 2 * 2, site);
    }
    return held;
  }

  static TS_DEVICE void hide(hw::Accumulator<kKeys>& scores, const Held& held) {
    TS_UNROLL
    for (int across = 0; across < kPatchesAcross; ++across) {
      TS_UNROLL
      for (int bit = 0; bit < 16; ++bit) {
        const int i = 16 * across + bit % 8 / 2 * 4 + bit / 8 * 2 + bit % 2;
        if ((held[across] & 1U << bit) != 0) scores[i] = -kInfinity;
      }
    }
  }

 private:
  // From a bit for each query to a bit for each row of a tile with packed heads.
  static TS_DEVICE void repeat_for_heads(Words& words, int first_row, int pack_shift, int q_len) {
    const int first = first_row >> pack_shift;
    const int end = min_of(((first_row + kSide - 1) >> pack_shift) + 1, q_len);
    Words repeated{};
    TS_NO_UNROLL
    for (int query = first; query < end; ++query) {
      const std::uint32_t rows = hw::ones_from(max_of((query << pack_shift) - first_row, 0)) &
                                 ~hw::ones_from(((query + 1) << pack_shift) - first_row);
      TS_UNROLL
      for (int k = 0; k < 8; ++k) repeated[k] |= (words[k] >> (query - first) & 1) != 0 ? rows : 0;
    }
    words = repeated;
  }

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

  // Quads trade places by patch, so that the makers of eight patches store to different banks.
  [[nodiscard]] TS_DEVICE hw::SharedAddress word(int patch, int lane) const {
    return hw::address_of(words_) + 4 * (patch * hw::kWarpSize + (lane ^ patch % 8 * 4));
  }

  hw::Shared<std::uint32_t> words_[kPatches * hw::kWarpSize];
};

// The same for a transposed tile, where a thread holds only two keys and makes its own bits.
template <int kRows>
class KeyBits {
 public:
  // `first_row` is a multiple of kRows, and `first_key` is that of the warp.
  static TS_DEVICE KeyBits make(const mask::Plan& plan, int slice, int first_row, int first_key) {
    const int lane = late_lane();
    const auto key_at = [&](int k) { return first_key + lane / 4 + 8 * k; };
    KeyBits bits{};
    // Takes `count` rows from the tile's row `top` on. Of every eight, the lane holds two.
    const auto keep = [&](int top, int count, int k, std::uint32_t hidden) {
      const std::uint32_t held = (hidden & 0x03030303U >> (32 - count)) << top % 32;
      bits.words_[top / 64] |= held << (top / 32 % 2 * 4 + k * 2);
    };
    const int row = first_row + lane % 4 * 2;
    if (plan.has_cells()) {
      // A piece must not cross from one word of a bitmap to the next.
      constexpr int kPiece = kRows % mask::kWordRows == 0 ? mask::kWordRows : kWarpRows;
      TS_UNROLL
      for (int top = 0; top < kRows; top += kPiece) {
        const auto hidden = load_cell_bits<2>(plan, slice, row + top, key_at);
        keep(top, kPiece, 0, hidden[0]);
        keep(top, kPiece, 1, hidden[1]);
      }
    } else {
      const auto runs = load_hidden_rows<2>(plan, slice, key_at);
      TS_UNROLL
      for (int top = 0; top < kRows; top += 32) {
        keep(top, 32, 0, plan.hidden_bits(runs[0], key_at(0), row + top));
        keep(top, 32, 1, plan.hidden_bits(runs[1], key_at(1), row + top));
      }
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

}  // namespace tilesieve::attn::sm90
