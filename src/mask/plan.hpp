// A plan cuts the score matrix into tiles, sequence by sequence, and tells a kernel which of them
// are empty, whole or partial. For intervals it is linear in the lengths: it keeps bounds for each
// key tile, and a kernel classifies tiles as it meets them. For cells it also keeps two bits a
// tile. Only the device knows how many sequences and tiles there are.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "mask/bitmaps/cells.hpp"
#include "mask/intervals/intervals.hpp"
#include "mask/tiling.hpp"

namespace tilesieve::mask {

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

// What the planner leaves in memory. One batch entry and head of a mask has one slice of each.
struct PlanArrays {
  Counts room{};  // of a slice in the next five

  Sequence* sequences = nullptr;
  RowBlock* row_blocks = nullptr;
  KeyTile* key_tiles = nullptr;
  int* sequence_of_tile = nullptr;
  TileWord* tile_words = nullptr;  // of cells: [slices, row blocks, words across]

  Counts* counts = nullptr;
  Workload* workload = nullptr;
  int* first_items = nullptr;  // [item slices + 1]: the items of all earlier slices
  ItemIndex* longest_first = nullptr;
  int* class_begins = nullptr;  // [kLengthClasses + 1], in longest_first
};

struct Plan {
  int q_len = 0;
  int kv_len = 0;
  Tiling tiling{};
  Band band;
  int kv_heads = 1;           // of the call. The slices of a KV head are all cut alike.
  int most_sequences = kFar;  // in a slice, where the caller knows better than the lengths tell
  int mask_batch = 1;
  int mask_heads = 1;

  // All null where the band is the whole mask: everything then follows from it in closed form.
  // Otherwise a mask has either `hidden` or `cells`.
  const HiddenRows* hidden = nullptr;  // [slices, kv_len]
  Cells cells{};
  PlanArrays arrays{};

  [[nodiscard]] TS_HOST_DEVICE bool has_mask() const { return has_intervals() || has_cells(); }
  [[nodiscard]] TS_HOST_DEVICE bool has_cells() const { return cells.grid != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE bool has_intervals() const { return hidden != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE TileShape tile() const { return tiling.tile; }

  // Slices.

  [[nodiscard]] TS_HOST_DEVICE std::int64_t slice_count() const {
    return std::int64_t{mask_batch} * mask_heads;
  }
  [[nodiscard]] TS_HOST_DEVICE int slices_per_kv_head() const {
    return mask_heads > kv_heads ? mask_heads / kv_heads : 1;
  }
  // A key tile is one item for all the slices of its KV head.
  [[nodiscard]] TS_HOST_DEVICE int slices_per_item() const {
    return tiling.items == Axis::kKeys ? slices_per_kv_head() : 1;
  }
  [[nodiscard]] TS_HOST_DEVICE int item_slice_count() const {
    return mask_batch * mask_heads / slices_per_item();
  }

  // The slice that query head `head` of `heads` reads.
  [[nodiscard]] TS_HOST_DEVICE int slice_of(int batch, int head, int heads) const {
    return (mask_batch == 1 ? 0 : batch) * mask_heads +
           (mask_heads == 1 ? 0 : head / (heads / mask_heads));
  }

  // Sequences, blocks and tiles.

  [[nodiscard]] TS_HOST_DEVICE int blocks_for(int rows) const {
    return ceil_div(tiling.packing.slabs_for(rows), tile().rows / kSlabRows);
  }
  [[nodiscard]] TS_HOST_DEVICE int tiles_for(int keys) const { return ceil_div(keys, tile().keys); }

  // The first past the padding.
  [[nodiscard]] TS_HOST_DEVICE int own_block(const Sequence& of) const {
    const int padding = of.rows.begin - of.padding_row;
    return padding == 0 ? of.first_block : of.first_block + blocks_for(padding);
  }
  [[nodiscard]] TS_HOST_DEVICE int own_tile(const Sequence& of) const {
    const int padding = of.keys.begin - of.padding_key;
    return padding == 0 ? of.first_tile : of.first_tile + tiles_for(padding);
  }

  [[nodiscard]] TS_HOST_DEVICE Counts counts(int slice) const {
    if (has_mask()) return hw::load_constant(arrays.counts + slice);
    const Sequence only = band_sequence();
    return {1, own_block(only) + blocks_for(only.rows.size()),
            own_tile(only) + tiles_for(only.keys.size())};
  }

  [[nodiscard]] TS_HOST_DEVICE Sequence sequence(int slice, int index) const {
    if (!has_mask()) return band_sequence();
    return hw::load_constant(arrays.sequences + at(slice, arrays.room.sequences, index));
  }

  [[nodiscard]] TS_HOST_DEVICE int sequence_of_tile(int slice, int index) const {
    if (!has_mask()) return 0;
    return hw::load_constant(arrays.sequence_of_tile + at(slice, arrays.room.key_tiles, index));
  }

  [[nodiscard]] TS_HOST_DEVICE KeyTile key_tile(int slice, int index) const {
    if (!has_mask()) return unmasked_tile(band_sequence(), index);
    return hw::load_constant(arrays.key_tiles + at(slice, arrays.room.key_tiles, index));
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock row_block(int slice, int index) const {
    if (!has_mask()) return unmasked_block(band_sequence(), index);
    return hw::load_constant(arrays.row_blocks + at(slice, arrays.room.row_blocks, index));
  }

  // These two are as the band alone would have them.
  [[nodiscard]] TS_HOST_DEVICE KeyTile unmasked_tile(const Sequence& of, int index) const {
    const int own = index - own_tile(of);
    const int first = own < 0 ? of.padding_key + (index - of.first_tile) * tile().keys
                              : of.keys.begin + own * tile().keys;
    const Range keys{first, min_of(first + tile().keys, own < 0 ? of.keys.begin : of.keys.end)};
    const bool unseen = own < 0 || band.min_lag > band.max_lag;
    return {{}, {}, unseen ? Range{} : intersection(band.rows_seeing(keys), of.rows), keys};
  }

  [[nodiscard]] TS_HOST_DEVICE RowBlock unmasked_block(const Sequence& of, int index) const {
    const HeadPacking& packing = tiling.packing;
    const int own = index - own_block(of);
    const Range all = own < 0 ? Range{of.padding_row, of.rows.begin} : of.rows;
    const int slabs = tile().rows / kSlabRows;
    const int slab = (own < 0 ? index - of.first_block : own) * slabs;
    const int down = packing.spread == 1 ? slab : slab / packing.spread;
    const int first_slab = slab - down * packing.spread;
    const int first = all.begin + down * packing.slab_queries() - (own < 0 ? 0 : rows_left_out(of));
    const int last_slab_row = first + packing.corner_of(first_slab + slabs - 1).query;
    const Range rows{max_of(first, all.begin),
                     min_of(last_slab_row + packing.slab_queries(), all.end)};

    RowBlock block{{}, rows, kv_len, of.keys.end, index, first_slab};
    const Range keys = intersection(band.keys_seen_by(rows), of.keys);
    if (own < 0 || keys.empty() || band.min_lag > band.max_lag) return block;
    const int skipped = (keys.begin - of.keys.begin) / tile().keys;
    block.key_tiles.hull = {own_tile(of) + skipped,
                            own_tile(of) + tiles_for(keys.end - of.keys.begin)};
    block.first_key = of.keys.begin + skipped * tile().keys;
    return block;
  }

  // The blocks that may see a tile of sequence `of`, counted from its first own block. Heads are
  // not packed.
  [[nodiscard]] TS_HOST_DEVICE Span blocks_seeing(const KeyTile& keys, const Sequence& of) const {
    if (keys.seen_by.empty()) return {};
    const auto below = [&](int row) { return (row - of.rows.begin) / tile().rows; };
    const auto above = [&](int row) { return below(row + tile().rows - 1); };
    const Range hull{below(keys.seen_by.begin), above(keys.seen_by.end)};
    const Range first = intersection(keys.from_all.first, keys.seen_by);
    const Range second = intersection(keys.from_all.second, keys.seen_by);
    const Range run = first.size() >= second.size() ? first : second;
    if (run.size() < tile().rows) return {hull, {}};
    const Range gap{max_of(above(run.begin), hull.begin + 1), min_of(below(run.end), hull.end - 1)};
    return {hull, gap.empty() ? Range{} : gap};
  }

  // Classes of tiles.

  [[nodiscard]] static TS_HOST_DEVICE bool may_see(Range rows, const KeyTile& keys) {
    return !trim(intersection(rows, keys.seen_by), keys.from_all).empty();
  }

  // As far as the band and the intervals tell.
  [[nodiscard]] TS_HOST_DEVICE Cuts cuts(Range rows, const KeyTile& of) const {
    const bool in_band = of.keys.size() == tile().keys && band.covers(rows, of.keys);
    return {(in_band ? 0 : Cuts::kBand) |
            (intersection(rows, of.from_any.first).empty() ? 0 : Cuts::kFirstRun) |
            (intersection(rows, of.from_any.second).empty() ? 0 : Cuts::kSecondRun)};
  }

  [[nodiscard]] TS_HOST_DEVICE TileClass classify(Range rows, const KeyTile& keys) const {
    if (!may_see(rows, keys)) return TileClass::kEmpty;
    return cuts(rows, keys).bits == 0 ? TileClass::kWhole : TileClass::kPartial;
  }

  [[nodiscard]] TS_HOST_DEVICE TileClass classify(int slice, const RowBlock& block,
                                                  int tile_index) const {
    if (!has_cells()) return classify(block.rows, key_tile(slice, tile_index));
    const TileWord word =
        hw::load_constant(words_of(slice, block.index) + tile_index / TileWord::kTiles);
    const std::uint32_t bit = 1U << tile_index % TileWord::kTiles;
    if ((word.live & bit) == 0) return TileClass::kEmpty;
    return (word.whole & bit) != 0 ? TileClass::kWhole : TileClass::kPartial;
  }

  // The block's nearest live tile after `tile_index`, or with a `step` of -1 before it; -1 if there
  // is none. Cells are only searched forward.
  [[nodiscard]] TS_HOST_DEVICE int next_live_tile(int slice, const RowBlock& block, int tile_index,
                                                  int step = 1) const {
    const auto& [hull, gap] = block.key_tiles;
    for (int next = tile_index + step; hull.contains(next);) {
      if (gap.contains(next)) return step > 0 ? gap.end : gap.begin - 1;
      if (has_cells()) {
        const int behind = next % TileWord::kTiles;
        const TileWord* const word = words_of(slice, block.index) + next / TileWord::kTiles;
        const std::uint32_t ahead = hw::load_constant(&word->live) >> behind;
        if (ahead != 0) return next + hw::lowest_bit(ahead);
        next += TileWord::kTiles - behind;
      } else if (!has_intervals() || may_see(block.rows, key_tile(slice, next))) {
        return next;
      } else {
        next += step;
      }
    }
    return -1;
  }

  [[nodiscard]] TS_HOST_DEVICE TileWord* words_of(int slice, int block_index) const {
    return arrays.tile_words + at(slice, arrays.room.row_blocks, block_index) *
                                   ceil_div(arrays.room.key_tiles, TileWord::kTiles);
  }

  // Pairs.

  [[nodiscard]] TS_HOST_DEVICE HiddenRows hidden_rows(int slice, int key) const {
    if (key >= kv_len) return {{0, kFar}, {0, 0}};
    if (!has_intervals()) return {};
    return hw::load_constant(hidden + at(slice, kv_len, key));
  }

  // Covers the rows that the band and `runs` let see `key`.
  [[nodiscard]] TS_HOST_DEVICE Range rows_seeing(int key, const HiddenRows& runs) const {
    return trim(intersection(band.rows_seeing({key, key + 1}), {0, q_len}), runs);
  }

  // hidden_bits for a mask of any form. With cells, `first_row` is a multiple of kWordRows.
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t hidden_word(int slice, int key, int first_row) const {
    const std::uint32_t bits = hidden_bits(hidden_rows(slice, key), key, first_row);
    return has_cells() ? bits | hw::load_constant(cells.word_of(slice, key, first_row)) : bits;
  }

  // Whether any of `rows` sees `key`.
  [[nodiscard]] TS_HOST_DEVICE bool is_seen(int slice, int key, Range rows = {0, kFar}) const {
    rows = intersection(rows, rows_seeing(key, hidden_rows(slice, key)));
    if (!has_cells() || rows.empty()) return !rows.empty();
    for (int row = rows.begin / kWordRows * kWordRows; row < rows.end; row += kWordRows) {
      if ((hidden_word(slice, key, row) | ~bits_of(rows, row)) != ~0U) return true;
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

  // Bit r says whether `rows` hold row `first_row + (r >> shift)`.
  [[nodiscard]] static TS_HOST_DEVICE std::uint32_t bits_of(Range rows, int first_row,
                                                            int shift = 0) {
    static_assert(std::int64_t{kFar + kMaxLength + 1024} * kSlabRows <= INT32_MAX);
    const auto from = [=](int row) { return hw::ones_from(max_of(row - first_row, 0) << shift); };
    return from(rows.begin) & ~from(rows.end);
  }

  // `rows` without the hidden rows at either end.
  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, const HiddenRows& runs) {
    // The first run gets a second turn, since the second run may end inside it.
    return trim(trim(trim(rows, runs.first), runs.second), runs.first);
  }

  [[nodiscard]] static TS_HOST_DEVICE std::int64_t at(int slice, int room, int index) {
    return std::int64_t{slice} * room + index;
  }

 private:
  // Of a sequence's first block, so that the diagonal cuts one tile of each later block and not
  // two. That never takes one more block.
  [[nodiscard]] TS_HOST_DEVICE int rows_left_out(const Sequence& of) const {
    if (!tiling.follows_diagonal || band.min_lag == -kFar || tile().rows % tile().keys != 0)
      return 0;
    const auto rest = [](int number, unsigned divisor) {
      return static_cast<int>(static_cast<unsigned>(number) % divisor);
    };
    const int rows = rest(of.rows.begin - band.min_lag - of.keys.begin, tile().keys);
    return rows + rest(of.rows.size() - 1, tile().rows) < tile().rows ? rows : 0;
  }

  // Calls align the band with the last row and key, so those need no padding.
  [[nodiscard]] TS_HOST_DEVICE Sequence band_sequence() const {
    const int first_row = tiling.by_sequence ? clamp_to(band.min_lag, 0, q_len) : 0;
    return {{first_row, q_len}, {clamp_to(-band.max_lag, 0, kv_len), kv_len}, 0, 0, 0, 0};
  }

  [[nodiscard]] static TS_HOST_DEVICE Range trim(Range rows, Range run) {
    return {run.contains(rows.begin) ? run.end : rows.begin,
            run.contains(rows.end - 1) ? run.begin : rows.end};
  }
};

}  // namespace tilesieve::mask
