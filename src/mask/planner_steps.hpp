// The planner's passes. A team of threads does each task of a pass: a warp on the GPU, one
// thread on the CPU. A Team has kSize, rank(), min, max and sum over its members, votes(flag),
// with a bit for each rank, and count_before(flag), the number of lower ranks whose flag is set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hw/host_or_device.hpp"
#include "mask/plan.hpp"

namespace tilesieve::mask {

// A plan under construction, with the writable side of its arrays.
struct Draft {
  Plan plan;
  KeyTileBounds* bounds;
  RowBlock* row_blocks;
  RowBlock* longest_first;
  std::int64_t* live_tiles;
  TileWord* tile_words;
  int* live_in_block;
};

Draft lay_out_plan(const Plan& outline, void* storage);

inline constexpr Range kNoHull{kFar, 0};

TS_DEVICE void widen(Range& hull, Range more) {
  if (!more.empty()) hull = {min_of(hull.begin, more.begin), max_of(hull.end, more.end)};
}

template <class Team>
TS_DEVICE Range team_hull(Range mine) {
  return {Team::min(mine.begin), Team::max(mine.end)};
}

struct BoundKeyTiles {
  static constexpr const char* kName = "plan_key_tiles";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.key_tile_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int key_tile) {
    const Plan& plan = draft.plan;
    constexpr Range kEverything{0, kFar};
    KeyTileBounds all{{kEverything, kEverything}, {kNoHull, kNoHull}, kNoHull};
    const Range keys = intersection(plan.keys_of(key_tile), {0, plan.kv_len});
    for (int key = keys.begin + Team::rank(); key < keys.end; key += Team::kSize) {
      const HiddenRows runs = plan.hidden_rows(slice, key);
      widen(all.from_any.first, runs.first);
      widen(all.from_any.second, runs.second);
      const Range in_band = intersection(plan.band.rows_seeing({key, key + 1}), {0, plan.q_len});
      const Range seen_by = Plan::trim(in_band, runs);
      if (seen_by.empty()) continue;  // hidden everywhere, whatever its runs say
      widen(all.seen_by, seen_by);
      all.from_all.first = intersection(all.from_all.first, runs.first);
      all.from_all.second = intersection(all.from_all.second, runs.second);
    }
    const auto common = [](Range r) { return Range{Team::max(r.begin), Team::min(r.end)}; };
    all = {{common(all.from_all.first), common(all.from_all.second)},
           {team_hull<Team>(all.from_any.first), team_hull<Team>(all.from_any.second)},
           team_hull<Team>(all.seen_by)};
    Team::store(draft.bounds + std::int64_t{slice} * plan.key_tile_count() + key_tile, all);
  }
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

// For cells, this pass and the next take the place of BoundKeyTiles. The bounds have no runs.
struct BoundKeyCells {
  static constexpr const char* kName = "plan_key_cells";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.key_tile_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int key_tile) {
    const Plan& plan = draft.plan;
    const Range keys = intersection(plan.keys_of(key_tile), {0, plan.kv_len});
    const Range in_band = plan.rows_seeing_by_band(key_tile);
    const Range down = in_band.empty() ? Range{} : pieces_of(in_band, kCellSide);
    Range seen_by = kNoHull;
    for (int cell = down.begin + Team::rank(); cell < down.end; cell += Team::kSize) {
      const Range rows = intersection(extent_of_cell(cell, plan.q_len), in_band);
      if (classify_cells(plan.cells, slice, rows, keys) != TileClass::kEmpty) widen(seen_by, rows);
    }
    Team::store(draft.bounds + std::int64_t{slice} * plan.key_tile_count() + key_tile,
                KeyTileBounds{{}, {}, team_hull<Team>(seen_by)});
  }
};

struct ClassifyTiles {
  static constexpr const char* kName = "plan_tiles";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.row_block_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int index) {
    const Plan& plan = draft.plan;
    const Range rows = plan.rows_of(index);
    TileWord* const words =
        draft.tile_words +
        (std::int64_t{slice} * plan.row_block_count() + index) * plan.words_across();
    for (int first = 0; first < plan.key_tile_count(); first += TileWord::kTiles) {
      TileWord word{};
      for (int bit = Team::rank(); bit < TileWord::kTiles; bit += Team::kSize) {
        const int tile = first + bit;
        const TileClass kind =
            tile < plan.key_tile_count() ? classify(plan, slice, rows, tile) : TileClass::kEmpty;
        word.live |= Team::votes(kind != TileClass::kEmpty) << (bit - Team::rank());
        word.whole |= Team::votes(kind == TileClass::kWhole) << (bit - Team::rank());
      }
      Team::store(words + first / TileWord::kTiles, word);
    }
  }

 private:
  static TS_DEVICE TileClass classify(const Plan& plan, int slice, Range rows, int tile) {
    const TileClass by_band = plan.classify(plan.bounds_of(slice, tile), rows, tile);
    if (by_band == TileClass::kEmpty) return by_band;
    const TileClass by_cells =
        classify_cells(plan.cells, slice, rows, intersection(plan.keys_of(tile), {0, plan.kv_len}));
    return by_cells == TileClass::kWhole ? by_band : by_cells;
  }
};

struct SpanRowBlocks {
  static constexpr const char* kName = "plan_row_blocks";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.row_block_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int index) {
    const Plan& plan = draft.plan;
    const RowBlock in_band = plan.row_block_of_band(index);
    Range span = kNoHull;
    int live = 0;
    for (int tile = in_band.key_tiles.begin + Team::rank(); tile < in_band.key_tiles.end;
         tile += Team::kSize) {
      if (plan.classify(slice, in_band.rows, tile) == TileClass::kEmpty) continue;
      span = {min_of(span.begin, tile), tile + 1};
      ++live;
    }
    live = Team::sum(live);
    span = team_hull<Team>(span);
    const std::int64_t at = std::int64_t{slice} * plan.row_block_count() + index;
    Team::store(draft.row_blocks + at, RowBlock{in_band.rows, live == 0 ? Range{} : span});
    Team::store(draft.live_in_block + at, live);
  }
};

// Sorts only by the power of two of a block's work, and from the bottom up within that: blocks
// that share keys then still run together, and find them in L2.
struct RankRowBlocks {
  static constexpr const char* kName = "plan_order";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& /*plan*/) { return 1; }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int /*task*/) {
    constexpr int kShortest = 16;  // tiles; below this the order hardly matters
    const int count = draft.plan.row_block_count();
    const std::int64_t first = std::int64_t{slice} * count;
    const auto live_in = [&](int index) {
      return index < 0 ? 0 : hw::load_constant(draft.live_in_block + first + index);
    };

    std::int64_t total = 0;
    int most = 0;
    for (int top = count - 1; top >= 0; top -= Team::kSize) {
      const int live = live_in(top - Team::rank());
      total += Team::sum(live);
      most = max_of(most, Team::max(live));
    }
    Team::store(draft.live_tiles + slice, total);

    int limit = kShortest;
    while (limit <= most) limit *= 2;
    for (int placed = 0; limit >= kShortest; limit /= 2) {
      const Range work{limit == kShortest ? 0 : limit / 2, limit};
      for (int top = count - 1; top >= 0; top -= Team::kSize) {
        const int index = top - Team::rank();
        const bool chosen = index >= 0 && work.contains(live_in(index));
        const int rank = placed + Team::count_before(chosen);
        if (chosen) {
          Team::store_each(draft.longest_first + first + rank, draft.plan.row_block(slice, index));
        }
        placed += Team::sum(chosen ? 1 : 0);
      }
    }
  }
};

// Calls run(Pass{}) for each pass that the plan needs, in order.
template <class Run>
void for_each_pass(const Plan& plan, Run run) {
  if (plan.has_cells()) {
    run(BoundKeyCells{});
    run(ClassifyTiles{});
  } else {
    run(BoundKeyTiles{});
  }
  run(SpanRowBlocks{});
  run(RankRowBlocks{});
}

}  // namespace tilesieve::mask
