// The planner's three passes. A team of threads does each task of a pass: a warp on the GPU, one
// thread on the CPU. A Team has kSize, rank(), min, max and sum over its members, and
// count_before(flag), the number of lower ranks whose flag is set.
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
  int* live_in_block;
};

Draft lay_out_plan(const Plan& outline, void* storage);

struct BoundKeyTiles {
  static constexpr const char* kName = "plan_key_tiles";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.key_tile_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int key_tile) {
    const Plan& plan = draft.plan;
    constexpr Range kEverything{0, kFar};
    constexpr Range kNothing{kFar, 0};
    KeyTileBounds all{{kEverything, kEverything}, {kNothing, kNothing}, kNothing};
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
    const auto hull = [](Range r) { return Range{Team::min(r.begin), Team::max(r.end)}; };
    all = {{common(all.from_all.first), common(all.from_all.second)},
           {hull(all.from_any.first), hull(all.from_any.second)},
           hull(all.seen_by)};
    Team::store(draft.bounds + std::int64_t{slice} * plan.key_tile_count() + key_tile, all);
  }

 private:
  static TS_DEVICE void widen(Range& hull, Range more) {
    if (!more.empty()) hull = {min_of(hull.begin, more.begin), max_of(hull.end, more.end)};
  }
};

struct SpanRowBlocks {
  static constexpr const char* kName = "plan_row_blocks";
  static TS_HOST_DEVICE int tasks_per_slice(const Plan& plan) { return plan.row_block_count(); }

  template <class Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int index) {
    const Plan& plan = draft.plan;
    const RowBlock in_band = plan.row_block_of_band(index);
    Range span{kFar, 0};
    int live = 0;
    for (int tile = in_band.key_tiles.begin + Team::rank(); tile < in_band.key_tiles.end;
         tile += Team::kSize) {
      if (plan.classify(slice, in_band.rows, tile) == TileClass::kEmpty) continue;
      span = {min_of(span.begin, tile), tile + 1};
      ++live;
    }
    live = Team::sum(live);
    span = {Team::min(span.begin), Team::max(span.end)};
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

}  // namespace tilesieve::mask
