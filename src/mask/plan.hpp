// A plan tells a kernel which tiles of the score matrix are empty, whole or partial. It is linear
// in the lengths: it keeps bounds for each key tile, and a kernel classifies tiles as it meets
// them.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "mask/intervals.hpp"

namespace tilesieve::mask {

struct TileShape {
  int rows;
  int keys;
  friend constexpr bool operator==(const TileShape&, const TileShape&) = default;
};

// Errs only towards kPartial, whose pairs are tested one by one.
enum class TileClass : std::uint8_t { kEmpty, kWhole, kPartial };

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

// One batch entry and head of a mask has one slice in each of the plan's arrays.
struct Plan {
  int q_len = 0;
  int kv_len = 0;
  TileShape tile{};
  Band band;
  int mask_batch = 1;
  int mask_heads = 1;

  // All null where the band is the whole mask: everything then follows from it in closed form.
  const HiddenRows* hidden = nullptr;        // [slices, kv_len]
  const KeyTileBounds* bounds = nullptr;     // [slices, key_tile_count]
  const RowBlock* row_blocks = nullptr;      // [slices, row_block_count], from the top
  const RowBlock* longest_first = nullptr;   // the same blocks, those with most live tiles first
  const std::int64_t* live_tiles = nullptr;  // [slices]

  [[nodiscard]] TS_HOST_DEVICE bool has_intervals() const { return hidden != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE int row_block_count() const { return ceil_div(q_len, tile.rows); }
  [[nodiscard]] TS_HOST_DEVICE int key_tile_count() const { return ceil_div(kv_len, tile.keys); }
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
    if (has_intervals()) {
      return hw::load_constant(bounds + std::int64_t{slice} * key_tile_count() + key_tile);
    }
    const Range keys = intersection(keys_of(key_tile), {0, kv_len});
    return {
        {},
        {},
        band.min_lag > band.max_lag ? Range{} : intersection(band.rows_seeing(keys), {0, q_len})};
  }

  // The block as it would be with no intervals.
  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block_of_band(int index) const {
    const Range rows = rows_of(index);
    const Range keys = intersection(band.keys_seen_by(rows), {0, kv_len});
    if (keys.empty() || band.min_lag > band.max_lag) return {rows, {0, 0}};
    return {rows, {keys.begin / tile.keys, ceil_div(keys.end, tile.keys)}};
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block(int slice, int index) const {
    if (!has_intervals()) return row_block_of_band(index);
    return hw::load_constant(row_blocks + std::int64_t{slice} * row_block_count() + index);
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block_by_rank(int slice, int rank) const {
    if (has_intervals()) {
      return hw::load_constant(longest_first + std::int64_t{slice} * row_block_count() + rank);
    }
    return row_block(slice, row_block_count() - 1 - rank);
  }

  [[nodiscard]] TS_HOST_DEVICE TileClass classify(const KeyTileBounds& tile_bounds, Range rows,
                                                  int key_tile) const {
    if (trim(intersection(rows, tile_bounds.seen_by), tile_bounds.from_all).empty()) {
      return TileClass::kEmpty;
    }
    const Range keys = keys_of(key_tile);
    const bool whole = keys.end <= kv_len && band.covers(rows, keys) &&
                       intersection(rows, tile_bounds.from_any.first).empty() &&
                       intersection(rows, tile_bounds.from_any.second).empty();
    return whole ? TileClass::kWhole : TileClass::kPartial;
  }

  [[nodiscard]] TS_HOST_DEVICE TileClass classify(int slice, Range rows, int key_tile) const {
    return classify(bounds_of(slice, key_tile), rows, key_tile);
  }

  // Bit r says whether row `first_row + r` cannot see `key`. Rows past q_len are unspecified.
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t hidden_bits(const HiddenRows& runs, int key,
                                                         int first_row) const {
    const auto from = [first_row](int row) { return hw::ones_from(max_of(row - first_row, 0)); };
    const auto within = [&](Range rows) { return from(rows.begin) & ~from(rows.end); };
    const Range in_band = {key < kv_len ? key + band.min_lag : kFar, key + 1 + band.max_lag};
    return within(runs.first) | within(runs.second) | ~within(in_band);
  }

  // `rows` without the hidden rows at either end.
  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, const HiddenRows& runs) {
    // The first run gets a second turn, since the second run may end inside it.
    return trim(trim(trim(rows, runs.first), runs.second), runs.first);
  }

 private:
  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, Range run) {
    return {run.contains(rows.begin) ? run.end : rows.begin,
            run.contains(rows.end - 1) ? run.begin : rows.end};
  }
};

}  // namespace tilesieve::mask
