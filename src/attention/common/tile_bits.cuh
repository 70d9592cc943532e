// A partial tile's mask as one bit a pair, arranged as the math warps hold their scores, so that
// hiding a score costs one instruction whatever the mask.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/fragments.cuh"
#include "attention/schedule/forward.cuh"
#include "attention/work.cuh"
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

// The bitmaps' words of rising keys of at most two cells, but from `row` on.
template <int kCount, class KeyAt>
TS_DEVICE hw::Array<std::uint32_t, kCount> load_cell_bits(const mask::Plan& plan, int slice,
                                                          int row, KeyAt key_at) {
  const int border = key_at(kCount - 1) & -mask::kCellSide;
  const std::uint32_t* const before = plan.cells.word_of(slice, key_at(0) & -mask::kCellSide, row);
  const std::uint32_t* const after = plan.cells.word_of(slice, border, row);
  hw::Array<std::uint32_t, kCount> words;
  TS_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const std::uint32_t* const word =
        (key_at(k) < border ? before : after) + (key_at(k) & (mask::kCellSide - 1));
    words[k] = hw::load_constant(word) >> (row & (mask::kWordRows - 1));
  }
  return words;
}

// The 32 rows of two neighbouring slabs, which hold either the same queries or the next ones.
class SlabPair {
 public:
  // `pair` counts through the tile.
  TS_DEVICE SlabPair(const mask::Plan& plan, const ItemRows& item, int pair) : plan_(plan) {
    const int first = plan.tiling.packing.corner_of(item.first_slab + 2 * pair).query;
    query_ = item.queries.begin + first;
    halves_ = plan.tiling.packing.corner_of(item.first_slab + 2 * pair + 1).query == first ? 0x1010
                                                                                           : 0x3210;
  }

  // For each key, a bit for each row from which `cuts` hide it. runs_of(0 or 1) gives one interval
  // of each key.
  template <int kCount, class RunsOf, class KeyAt>
  [[nodiscard]] TS_DEVICE hw::Array<std::uint32_t, kCount> hidden(const ItemKeys& item,
                                                                  mask::Cuts cuts, RunsOf runs_of,
                                                                  KeyAt key_at) const {
    hw::Array<std::uint32_t, kCount> words{};
    if (cuts.by(mask::Cuts::kCells)) {
      words = load_cell_bits<kCount>(plan_, item.mask_slice, query_, key_at);
      if (shift() > 0) words = repeated_for_heads(words);
    }
    const auto add = [&](auto bits_of_key) {
      hw::keep_branch();
      TS_UNROLL
      for (int k = 0; k < kCount; ++k) words[k] |= bits_of_key(k);
    };
    const auto bits_of = [&](mask::Range rows) {
      return mask::Plan::bits_of(rows, query_, shift());
    };
    if (cuts.by(mask::Cuts::kBand)) {
      // From the first key's, so that the others' cost one addition.
      const int first = key_at(0);
      const int begin = hw::opaque(first + plan_.band.min_lag - query_);
      const int end = hw::opaque(first + 1 + plan_.band.max_lag - query_);
      const int keys = hw::opaque(item.key_end - first);
      add([&](int k) {
        const int ahead = key_at(k) - first;
        return ~mask::Plan::bits_of({begin, end}, -ahead, shift()) | (ahead < keys ? 0 : ~0U);
      });
    }
    const auto add_run = [&](int run) {
      const auto runs = runs_of(run);
      add([&](int k) { return bits_of(runs[k]); });
    };
    if constexpr (kCount > 4) {
      // A loop, because these instructions compete with the math warps' for the cache.
      const int last = cuts.by(mask::Cuts::kSecondRun) ? 1 : 0;
      TS_NO_UNROLL
      for (int run = cuts.by(mask::Cuts::kFirstRun) ? 0 : 1; run <= last; ++run) add_run(run);
    } else {
      if (cuts.by(mask::Cuts::kFirstRun)) add_run(0);
      if (cuts.by(mask::Cuts::kSecondRun)) add_run(1);
    }
    return in_halves(words);
  }

 private:
  template <class Words>
  [[nodiscard]] TS_DEVICE Words in_halves(Words words) const {
    if (plan_.tiling.packing.spread == 1) return words;
    hw::keep_branch();
    TS_UNROLL
    for (std::uint32_t& word : words.values) word = hw::permute_bytes(word, 0, halves_);
    return words;
  }

  [[nodiscard]] TS_DEVICE int shift() const { return plan_.tiling.packing.shift; }

  template <int kCount>
  [[nodiscard]] TS_DEVICE hw::Array<std::uint32_t, kCount> repeated_for_heads(
      const hw::Array<std::uint32_t, kCount>& words) const {
    hw::Array<std::uint32_t, kCount> repeated{};
    const int queries = min_of(mask::kWordRows >> shift(), plan_.q_len - query_);
    TS_NO_UNROLL
    for (int query = 0; query < queries; ++query) {
      const std::uint32_t rows = mask::Plan::bits_of({query, query + 1}, 0, shift());
      TS_UNROLL
      for (int k = 0; k < kCount; ++k) repeated[k] |= (words[k] >> query & 1) != 0 ? rows : 0;
    }
    return repeated;
  }

  const mask::Plan& plan_;
  int query_;
  std::uint32_t halves_;
};

// Which of a thread's scores are hidden: for each of its rows, a bit for each of its keys.
template <int kKeys>
struct HiddenScores {
  static_assert(kKeys <= 128);
  hw::Array<std::uint32_t, 2> rows;

  // The bits of the thread's keys that are not `seen`. Those count from the tile's first key.
  static TS_DEVICE std::uint32_t outside(mask::Range seen, int lane) {
    // The bits of the thread's keys from `key` on. Of every eight, it holds two.
    const auto from = [lane](int key) {
      const int shifted = max_of(key - lane % 4 * 2 + 6, 0);
      return hw::ones_from((shifted >> 3) + ((shifted + 1) >> 3));
    };
    return ~from(seen.begin) | from(seen.end);
  }

  // By a band, and by the end of the keys. The slab's queries and `keys` count likewise.
  static TS_DEVICE HiddenScores by_band(mask::Band band, const mask::HeadPacking& packing,
                                        int first_query, int keys, int lane) {
    HiddenScores hidden;
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = first_query + packing.within_slab(lane / 4 + 8 * row).query;
      const mask::Range seen = band.keys_seen_by({query, query + 1});
      hidden.rows[row] = outside({seen.begin, min_of(seen.end, keys)}, lane);
    }
    return hidden;
  }

  // From four patches: see TileBits. `slab` counts through the tile.
  static TS_DEVICE HiddenScores of_patches(const hw::Vector<std::uint32_t, 4>& patches, int slab) {
    const std::uint32_t half = slab % 2 == 0 ? 0x5140 : 0x7362;
    const std::uint32_t left = hw::permute_bytes(patches[0], patches[1], half);
    const std::uint32_t right = hw::permute_bytes(patches[2], patches[3], half);
    return {{hw::permute_bytes(left, right, 0x5410), hw::permute_bytes(left, right, 0x7632)}};
  }

  // Calls hide(i, is_hidden) for each element of the scores. `is_hidden` is any bit, or 0.
  template <class Hide>
  TS_DEVICE void for_each(Hide hide) const {
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      TS_UNROLL
      for (int bit = 0; bit < kKeys / 4; ++bit)
        hide(bit / 2 * 4 + row * 2 + bit % 2, rows[row] & 1U << bit);
    }
  }
};

// The bits of a tile that intervals or bitmaps cut, which spare warps make.
//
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
  static TS_DEVICE Words make(const mask::Plan& plan, const ItemRows& rows, const ItemKeys& keys,
                              int first_key, mask::Cuts cuts, unsigned maker) {
    const int patch = maker / kMakersPerPatch;
    const int key = first_key + patch % kPatchesAcross * kSide + maker % kMakersPerPatch * 2;
    const auto key_at = [key](int k) { return key + k / 2 * 8 + k % 2; };
    // One interval at a time: most tiles need only one, and the registers hold no more.
    using Pair = hw::Vector<int, 2>;
    const auto runs_of = [&](int run) {
      const mask::HiddenRows* const first =
          plan.hidden + mask::Plan::at(keys.mask_slice, plan.kv_len, hw::opaque(key));
      const Pair* const pairs = reinterpret_cast<const Pair*>(first) + run;
      const int left = hw::opaque(plan.kv_len - key);  // the band hides the keys past the end
      hw::Array<mask::Range, 8> runs{};
      // Neighbours share a line of the cache, so only the first four loads can miss.
      TS_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int k = i % 4 * 2 + i / 4;
        const int ahead = key_at(k) - key;
        if (ahead >= left) continue;
        const Pair pair = hw::load_constant(pairs + 2 * ahead);
        runs[k] = {pair[0], pair[1]};
      }
      return runs;
    };
    Words words =
        SlabPair(plan, rows, patch / kPatchesAcross).hidden<8>(keys, cuts, runs_of, key_at);
    transpose_bytes(words);
    return words;
  }

  TS_DEVICE void store(unsigned maker, const Words& words, hw::Site site = {}) {
    const int patch = maker / kMakersPerPatch;
    const int lane = maker % kMakersPerPatch;
    const hw::Array<hw::SharedAddress, 2> firsts{word_of(patch, lane), word_of(patch, lane + 4)};
    constexpr int kTwoQuadsBytes = 8 * (kInterleaved ? sizeof(Held) : sizeof(std::uint32_t));
    TS_UNROLL
    for (int quad = 0; quad < 8; ++quad)
      hw::store_shared(firsts[quad % 2] + quad / 2 * kTwoQuadsBytes, words[quad], site);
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

  [[nodiscard]] TS_DEVICE hw::SharedAddress word_of(unsigned patch, int lane) const {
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

  // Nothing here waits for a load. With cells, `first_row` is a multiple of kRows. `first_key` is
  // the warp's.
  static TS_DEVICE Source fetch(const mask::Plan& plan, int slice, int first_row, int first_key,
                                int lane) {
    const int key = first_key + lane / 4;
    Source source{};
    if (plan.has_cells()) {
      TS_UNROLL
      for (int piece = 0; piece < kRows / kPiece; ++piece) {
        const int row = first_row + piece * kPiece;
        source[piece] = hw::load_constant(plan.cells.word_of(slice, key, row));
        source[kSourceWords + piece] = hw::load_constant(plan.cells.word_of(slice, key + 8, row));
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
