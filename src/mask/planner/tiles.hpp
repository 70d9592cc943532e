// The passes that describe each key tile and row block.
#pragma once

#include <cstdint>

#include "mask/planner/draft.hpp"

namespace tilesieve::mask {

// Gathers what keys, or runs of keys, have in common.
class TileBounds {
 public:
  TS_DEVICE void add(Range seen_by, const HiddenRows& from_all) {
    if (seen_by.empty()) return;  // hidden everywhere, whatever its runs say
    widen(bounds_.seen_by, seen_by);
    bounds_.from_all = {intersection(bounds_.from_all.first, from_all.first),
                        intersection(bounds_.from_all.second, from_all.second)};
  }

  TS_DEVICE void add_cuts(const HiddenRows& runs) {
    widen(bounds_.from_any.first, runs.first);
    widen(bounds_.from_any.second, runs.second);
  }

  template <hw::Team Team>
  [[nodiscard]] TS_DEVICE KeyTile of_team(Range keys) const {
    const auto common = [](Range r) { return Range{Team::max(r.begin), Team::min(r.end)}; };
    return {{common(bounds_.from_all.first), common(bounds_.from_all.second)},
            {team_hull<Team>(bounds_.from_any.first), team_hull<Team>(bounds_.from_any.second)},
            team_hull<Team>(bounds_.seen_by),
            keys};
  }

 private:
  KeyTile bounds_{{{0, kFar}, {0, kFar}}, {{kFar, 0}, {kFar, 0}}, {kFar, 0}, {}};
};

// The class of a rectangle of pairs inside the mask, as far as its cells tell.
TS_DEVICE TileClass classify_cells(const Cells& cells, int slice, Range rows, Range keys) {
  const Range down = pieces_of(rows, kCellSide);
  const Range across = pieces_of(keys, kCellSide);
  bool live = false;
  bool whole = true;
  for (int key_cell = across.begin; key_cell < across.end; ++key_cell) {
    for (int row_cell = down.begin; row_cell < down.end; ++row_cell) {
      const int bitmap = cells.at(slice, key_cell, row_cell);
      live |= bitmap != kAllHidden;
      whole &= bitmap == kAllVisible;
    }
  }
  if (!live) return TileClass::kEmpty;
  return whole ? TileClass::kWhole : TileClass::kPartial;
}

struct BoundKeyTiles {
  static constexpr const char* kName = "plan_key_tiles";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& draft) { return draft.tasks; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int task) {
    const Plan& plan = draft.plan;
    const Counts counts = plan.counts(slice);
    for (int index = task; index < counts.key_tiles; index += draft.tasks) {
      const int number = hw::last_passing<Team>(counts.sequences, [&](int each) {
        return hw::load_constant(&draft.sequence(slice, each)->first_tile) <= index;
      });
      const Sequence sequence = plan.sequence(slice, number);
      KeyTile tile = plan.unmasked_tile(sequence, index);
      const ItemLength length = plan.has_cells() ? bound_cells<Team>(plan, slice, tile)
                                                 : bound<Team>(draft, slice, sequence, tile);
      const std::int64_t at = Plan::at(slice, plan.arrays.room.key_tiles, index);
      Team::store(plan.arrays.key_tiles + at, tile);
      Team::store(plan.arrays.sequence_of_tile + at, number);
      if (plan.tiling.items == Axis::kKeys) Team::store(draft.lengths + at, length);
    }
  }

 private:
  template <hw::Team Team>
  static TS_DEVICE ItemLength bound(const Draft& draft, int slice, const Sequence& sequence,
                                    KeyTile& tile) {
    const Plan& plan = draft.plan;
    const bool is_padding = tile.keys.begin < sequence.keys.begin;
    const int first_row =
        hw::load_constant(draft.first_rows + Plan::at(slice, plan.kv_len, tile.keys.begin));
    // A kernel whose items are key tiles leaves it to the intervals to hide the keys past the end.
    const int end = plan.tiling.items == Axis::kRows
                        ? tile.keys.end
                        : min_of(tile.keys.begin + plan.tile().keys, plan.kv_len);
    TileBounds bounds;
    for (int key = tile.keys.begin + Team::rank(); key < end; key += Team::kSize) {
      const HiddenRows runs = plan.hidden_rows(slice, key);
      bounds.add_cuts(runs);
      if (key < tile.keys.end) bounds.add(plan.rows_seeing(key, runs), runs);
    }
    tile = bounds.of_team<Team>(tile.keys);
    return {plan.blocks_seeing(tile, sequence).size(),
            is_padding ? 0 : max_of(sequence.rows.end - first_row, 0)};
  }

  // These bounds have no runs.
  template <hw::Team Team>
  static TS_DEVICE ItemLength bound_cells(const Plan& plan, int slice, KeyTile& tile) {
    const Range in_band = tile.seen_by;
    const Range down = in_band.empty() ? Range{} : pieces_of(in_band, kCellSide);
    Range seen_by = kNoHull;
    int live_rows = 0;
    for (int cell = down.begin + Team::rank(); cell < down.end; cell += Team::kSize) {
      const Range rows = intersection(extent_of_cell(cell, plan.q_len), in_band);
      if (classify_cells(plan.cells, slice, rows, tile.keys) == TileClass::kEmpty) continue;
      widen(seen_by, rows);
      live_rows += rows.size();
    }
    tile.seen_by = team_hull<Team>(seen_by);
    return {ceil_div(Team::sum(live_rows), plan.tile().rows), 0};
  }
};

template <int kLevel>
struct BoundSpans {
  static constexpr const char* kName = "plan_spans";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& draft) {
    return min_of(draft.tasks, draft.room_at(kLevel));
  }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int task) {
    const int parts = ceil_div(draft.plan.counts(slice).key_tiles, 1 << kLevelShift * (kLevel - 1));
    for (int index = task; index << kLevelShift < parts; index += tasks_per_slice(draft)) {
      TileBounds bounds;
      const int end = min_of((index + 1) << kLevelShift, parts);
      for (int part = (index << kLevelShift) + Team::rank(); part < end; part += Team::kSize) {
        const KeyTile its = hw::load_constant(draft.span(kLevel - 1, slice, part));
        bounds.add(its.seen_by, its.from_all);
      }
      Team::store(draft.span(kLevel, slice, index), bounds.of_team<Team>({}));
    }
  }
};

// Takes a row block's live tiles in order, and keeps the widest gap between them.
struct LiveTiles {
  Span span{};
  int count = 0;

  // `live` has a bit for each tile from `base`.
  TS_DEVICE void add(int base, std::uint32_t live) {
    while (live != 0) {
      const int first = hw::lowest_bit(live);
      const std::uint32_t dead_after = ~live & hw::ones_from(first);
      const int end = dead_after == 0 ? TileWord::kTiles : hw::lowest_bit(dead_after);
      if (count == 0) {
        span.hull.begin = base + first;
      } else if (base + first - span.hull.end > span.gap.size()) {
        span.gap = {span.hull.end, base + first};
      }
      span.hull.end = base + end;
      count += end - first;
      live &= hw::ones_from(end);
    }
  }
};

struct SpanRowBlocks {
  static constexpr const char* kName = "plan_row_blocks";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& draft) { return draft.tasks; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int task) {
    const Plan& plan = draft.plan;
    const Counts counts = plan.counts(slice);
    for (int index = task; index < counts.row_blocks; index += draft.tasks) {
      const int number = hw::last_passing<Team>(counts.sequences, [&](int each) {
        return hw::load_constant(&draft.sequence(slice, each)->first_block) <= index;
      });
      RowBlock block = plan.unmasked_block(plan.sequence(slice, number), index);
      const LiveTiles live = plan.has_cells() ? classify<Team>(plan, slice, block, counts.key_tiles)
                                              : search<Team>(draft, slice, block);
      const int skipped = live.span.hull.begin - block.key_tiles.hull.begin;
      block.first_key =
          live.count == 0 ? plan.kv_len : block.first_key + skipped * plan.tile().keys;
      block.key_tiles = live.span;
      const std::int64_t at = Plan::at(slice, plan.arrays.room.row_blocks, index);
      Team::store(plan.arrays.row_blocks + at, block);
      if (plan.tiling.items == Axis::kRows) {
        Team::store(draft.lengths + at, {live.count, live.count});
      }
    }
  }

 private:
  template <hw::Team Team>
  static TS_DEVICE LiveTiles search(const Draft& draft, int slice, const RowBlock& block) {
    const Range tiles = block.key_tiles.hull;
    // A bit for each of the spans from the one that holds `tile`.
    const auto live_from = [&](int level, int tile) {
      const int index = (tile >> kLevelShift * level) + Team::rank();
      return Team::votes(
          index <= (tiles.end - 1) >> kLevelShift * level &&
          Plan::may_see(block.rows, hw::load_constant(draft.span(level, slice, index))));
    };
    LiveTiles found;
    int level = 0;
    for (int tile = tiles.begin; tile < tiles.end;) {
      const int shift = kLevelShift * level;
      const std::uint32_t live = live_from(level, tile);
      if (level == 0) found.add(tile, live);
      const int passed = level == 0 || live == 0 ? Team::kSize : hw::lowest_bit(live);
      tile = max_of(tile, ((tile >> shift) + passed) << shift);
      // Wider spans after none was live, and narrower ones within a live one.
      level = live == 0 ? min_of(level + 1, draft.levels) : max_of(level - 1, 0);
    }
    return found;
  }

  // Writes the block's words.
  template <hw::Team Team>
  static TS_DEVICE LiveTiles classify(const Plan& plan, int slice, const RowBlock& block,
                                      int tiles) {
    LiveTiles found;
    for (int first = 0; first < tiles; first += TileWord::kTiles) {
      TileWord word{};
      for (int bit = Team::rank(); bit < TileWord::kTiles; bit += Team::kSize) {
        const TileClass kind = block.key_tiles.hull.contains(first + bit)
                                   ? class_of(plan, slice, block.rows, first + bit)
                                   : TileClass::kEmpty;
        word.live |= Team::votes(kind != TileClass::kEmpty) << (bit - Team::rank());
        word.whole |= Team::votes(kind == TileClass::kWhole) << (bit - Team::rank());
      }
      Team::store(plan.words_of(slice, block.index) + first / TileWord::kTiles, word);
      found.add(first, word.live);
    }
    return found;
  }

  static TS_DEVICE TileClass class_of(const Plan& plan, int slice, Range rows, int index) {
    const KeyTile tile = plan.key_tile(slice, index);
    const TileClass by_band = plan.classify(rows, tile);
    if (by_band == TileClass::kEmpty) return by_band;
    const TileClass by_cells = classify_cells(plan.cells, slice, rows, tile.keys);
    return by_cells == TileClass::kWhole ? by_band : by_cells;
  }
};

}  // namespace tilesieve::mask
