// A plan tells a kernel which tiles of the score matrix are empty, whole or partial. For intervals
// it is linear in the lengths: it keeps bounds for each key tile, and a kernel classifies tiles as
// it meets them. For cells it also keeps two bits for each tile.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "mask/bitmaps/cells.hpp"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::mask {

struct TileShape {
  int rows;
  int keys;
  friend constexpr bool operator==(const TileShape&, const TileShape&) = default;
};

// Errs only towards kPartial, whose pairs are tested one by one.
enum class TileClass : std::uint8_t { kEmpty, kWhole, kPartial };

// What may hide pairs of a tile.
struct Cuts {
  static constexpr std::uint32_t kBand = 1;  // or the end of the keys
  static constexpr std::uint32_t kFirstRun = 2;
  static constexpr std::uint32_t kSecondRun = 4;
  static constexpr std::uint32_t kCells = 8;

  std::uint32_t bits;

  [[nodiscard]] TS_HOST_DEVICE bool by(std::uint32_t any_of) const { return (bits & any_of) != 0; }
};

// What the keys of one tile have in common.
struct alignas(16) KeyTileBounds {
  HiddenRows from_all;  // rows hidden from every key
  HiddenRows from_any;  // covers the rows hidden from some key
  Range seen_by;        // covers the rows that see some key, the band included
};

// A block of rows, and the key tiles that it has to visit.
struct alignas(16) RowBlock {
  Range rows;
  Range key_tiles;  // from its first live tile to its last; {0, 0} if it has none
};

// The classes of a row block's tiles 32w to 32w + 31, a bit each.
struct alignas(8) TileWord {
  static constexpr int kTiles = 32;
  std::uint32_t live;
  std::uint32_t whole;
};

// One batch entry and head of a mask has one slice in each of the plan's arrays.
struct Plan {
  int q_len = 0;
  int kv_len = 0;
  TileShape tile{};
  Band band;
  int mask_batch = 1;
  int mask_heads = 1;

  // All null where the band is the whole mask: everything then follows from it in closed form.
  // Otherwise a mask has either `hidden`, or `cells` and `tile_words`.
  const HiddenRows* hidden = nullptr;        // [slices, kv_len]
  const KeyTileBounds* bounds = nullptr;     // [slices, key_tile_count]
  const RowBlock* row_blocks = nullptr;      // [slices, row_block_count], from the top
  const RowBlock* longest_first = nullptr;   // the same blocks, those with most live tiles first
  const std::int64_t* live_tiles = nullptr;  // [slices]
  const TileWord* tile_words = nullptr;      // [slices, row_block_count, words_across]
  Cells cells{};

  [[nodiscard]] TS_HOST_DEVICE bool has_mask() const { return has_intervals() || has_cells(); }
  [[nodiscard]] TS_HOST_DEVICE bool has_cells() const { return cells.grid != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE bool has_intervals() const { return hidden != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE int row_block_count() const { return ceil_div(q_len, tile.rows); }
  [[nodiscard]] TS_HOST_DEVICE int key_tile_count() const { return ceil_div(kv_len, tile.keys); }
  [[nodiscard]] TS_HOST_DEVICE int words_across() const {
    return ceil_div(key_tile_count(), TileWord::kTiles);
  }
  [[nodiscard]] TS_HOST_DEVICE std::int64_t slice_count() const {
    return std::int64_t{mask_batch} * mask_heads;
  }

  // The slice that query head `head` of `heads` reads.
  [[nodiscard]] TS_HOST_DEVICE int slice_of(int batch, int head, int heads) const {
    return (mask_batch == 1 ? 0 : batch) * mask_heads +
           (mask_heads == 1 ? 0 : head / (heads / mask_heads));
  }

  [[nodiscard]] TS_HOST_DEVICE Range rows_of(int row_block) const {
    return {row_block * tile.rows, min_of((row_block + 1) * tile.rows, q_len)};
  }

  // May reach past kv_len, which makes the last tile partial.
  [[nodiscard]] TS_HOST_DEVICE Range keys_of(int key_tile) const {
    return {key_tile * tile.keys, (key_tile + 1) * tile.keys};
  }

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden_rows(int slice, int key) const {
    if (key >= kv_len) return {{0, kFar}, {0, 0}};
    if (!has_intervals()) return {};
    return hw::load_constant(hidden + std::int64_t{slice} * kv_len + key);
  }

  [[nodiscard]] TS_HOST_DEVICE KeyTileBounds bounds_of(int slice, int key_tile) const {
    if (has_mask()) {
      return hw::load_constant(bounds + std::int64_t{slice} * key_tile_count() + key_tile);
    }
    return {{}, {}, rows_seeing_by_band(key_tile)};
  }

  [[nodiscard]] TS_HOST_DEVICE Range rows_seeing_by_band(int key_tile) const {
    const Range keys = intersection(keys_of(key_tile), {0, kv_len});
    return band.min_lag > band.max_lag ? Range{} : intersection(band.rows_seeing(keys), {0, q_len});
  }

  // The block as it would be with no mask.
  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block_of_band(int index) const {
    const Range rows = rows_of(index);
    const Range keys = intersection(band.keys_seen_by(rows), {0, kv_len});
    if (keys.empty() || band.min_lag > band.max_lag) return {rows, {0, 0}};
    return {rows, {keys.begin / tile.keys, ceil_div(keys.end, tile.keys)}};
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block(int slice, int index) const {
    if (!has_mask()) return row_block_of_band(index);
    return hw::load_constant(row_blocks + std::int64_t{slice} * row_block_count() + index);
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block_by_rank(int slice, int rank) const {
    if (has_mask()) {
      return hw::load_constant(longest_first + std::int64_t{slice} * row_block_count() + rank);
    }
    return row_block(slice, row_block_count() - 1 - rank);
  }

  // As far as the band and the bounds tell.
  [[nodiscard]] TS_HOST_DEVICE TileClass classify(const KeyTileBounds& tile_bounds, Range rows,
                                                  int key_tile) const {
    if (trim(intersection(rows, tile_bounds.seen_by), tile_bounds.from_all).empty()) {
      return TileClass::kEmpty;
    }
    return cuts(tile_bounds, rows, key_tile).bits == 0 ? TileClass::kWhole : TileClass::kPartial;
  }

  // Of a tile that is not whole.
  [[nodiscard]] TS_HOST_DEVICE Cuts cuts_of(int slice, Range rows, int key_tile) const {
    if (has_cells()) return {cuts({}, rows, key_tile).bits | Cuts::kCells};
    return cuts(bounds_of(slice, key_tile), rows, key_tile);
  }

  // `rows` lie in one row block.
  [[nodiscard]] TS_HOST_DEVICE TileClass classify(int slice, Range rows, int key_tile) const {
    if (!has_cells()) return classify(bounds_of(slice, key_tile), rows, key_tile);
    const TileWord word = hw::load_constant(words_of(slice, rows) + key_tile / TileWord::kTiles);
    const std::uint32_t bit = 1U << key_tile % TileWord::kTiles;
    if ((word.live & bit) == 0) return TileClass::kEmpty;
    return (word.whole & bit) != 0 ? TileClass::kWhole : TileClass::kPartial;
  }

  // The block's first live tile after `key_tile`; -1 if it has none.
  [[nodiscard]] TS_HOST_DEVICE int next_live_tile(int slice, const RowBlock& block,
                                                  int key_tile) const {
    int at = key_tile + 1;
    if (!has_cells()) {
      for (; at < block.key_tiles.end; ++at) {
        if (classify(bounds_of(slice, at), block.rows, at) != TileClass::kEmpty) return at;
      }
      return -1;
    }
    const TileWord* words = words_of(slice, block.rows);
    while (at < block.key_tiles.end) {
      const int behind = at % TileWord::kTiles;
      const std::uint32_t ahead = hw::load_constant(&words[at / TileWord::kTiles].live) >> behind;
      if (ahead != 0) return at + hw::lowest_bit(ahead);
      at += TileWord::kTiles - behind;
    }
    return -1;
  }

  // hidden_bits for a mask of any form. `first_row` is a multiple of kWordRows.
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t hidden_word(int slice, int key, int first_row) const {
    const std::uint32_t bits = hidden_bits(hidden_rows(slice, key), key, first_row);
    return has_cells() ? bits | hw::load_constant(cells.word_of(slice, key, first_row)) : bits;
  }

  // Whether any row sees `key`.
  [[nodiscard]] TS_HOST_DEVICE bool is_seen(int slice, int key) const {
    Range rows = intersection(band.rows_seeing({key, key + 1}), {0, q_len});
    if (!has_cells() || key >= kv_len) return !trim(rows, hidden_rows(slice, key)).empty();
    rows = intersection(rows, bounds_of(slice, key / tile.keys).seen_by);
    for (int row = rows.begin / kWordRows * kWordRows; row < rows.end; row += kWordRows) {
      if ((hidden_word(slice, key, row) | hw::ones_from(rows.end - row)) != ~0U) return true;
    }
    return false;
  }

  // Bit r says whether the band or `runs` hide `key` from row `first_row + r`. Rows past q_len are
  // unspecified.
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t hidden_bits(const HiddenRows& runs, int key,
                                                         int first_row) const {
    const Range in_band = {key < kv_len ? key + band.min_lag : kFar, key + 1 + band.max_lag};
    return bits_of(runs.first, first_row) | bits_of(runs.second, first_row) |
           ~bits_of(in_band, first_row);
  }

  // Bit r says whether `rows` hold row `first_row + r`.
  [[nodiscard]] static TS_HOST_DEVICE std::uint32_t bits_of(Range rows, int first_row) {
    const auto from = [first_row](int row) { return hw::ones_from(max_of(row - first_row, 0)); };
    return from(rows.begin) & ~from(rows.end);
  }

  // `rows` without the hidden rows at either end.
  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, const HiddenRows& runs) {
    // The first run gets a second turn, since the second run may end inside it.
    return trim(trim(trim(rows, runs.first), runs.second), runs.first);
  }

 private:
  [[nodiscard]] TS_HOST_DEVICE Cuts cuts(const KeyTileBounds& tile_bounds, Range rows,
                                         int key_tile) const {
    const Range keys = keys_of(key_tile);
    return {(keys.end <= kv_len && band.covers(rows, keys) ? 0 : Cuts::kBand) |
            (intersection(rows, tile_bounds.from_any.first).empty() ? 0 : Cuts::kFirstRun) |
            (intersection(rows, tile_bounds.from_any.second).empty() ? 0 : Cuts::kSecondRun)};
  }

  [[nodiscard]] TS_HOST_DEVICE const TileWord* words_of(int slice, Range rows) const {
    return tile_words +
           (std::int64_t{slice} * row_block_count() + rows.begin / tile.rows) * words_across();
  }

  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, Range run) {
    return {run.contains(rows.begin) ? run.end : rows.begin,
            run.contains(rows.end - 1) ? run.begin : rows.end};
  }
};

}  // namespace tilesieve::mask
