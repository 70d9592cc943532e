// The passes that find a mask's sequences. One starts at each seen key where all the rows that see
// earlier keys come before all the rows that see this key or later ones.
#pragma once

#include "mask/planner/draft.hpp"

namespace tilesieve::mask {

// Calls visit(slice) for the slices that are cut like this one.
template <class Visit>
TS_DEVICE void for_each_alike(const Plan& plan, int slice, Visit visit) {
  const int count = plan.slices_per_kv_head();
  for (int member = 0; member < count; ++member) visit(slice - slice % count + member);
}

TS_DEVICE Range rows_seeing_in_any(const Plan& plan, int slice, int key) {
  Range rows = kNoHull;
  for_each_alike(plan, slice, [&](int each) {
    widen(rows, plan.rows_seeing(key, plan.hidden_rows(each, key)));
  });
  return rows;
}

// Where the first tile begins of a sequence whose first `row` sees `key` first: see KeyOrigin.
TS_DEVICE int first_tile_key(const Plan& plan, int slice, int row, int key, int keys_before) {
  if (plan.tiling.origin == KeyOrigin::kFirstSeen) return key;
  const int source = plan.tiling.origin == KeyOrigin::kNextSlice
                         ? slice + 1
                         : slice - slice % plan.slices_per_kv_head();
  int origin = keys_before;
  for (int seen = key; origin < seen;) {
    const int middle = origin + (seen - origin) / 2;
    const HiddenRows runs = plan.hidden_rows(source, middle);
    if (runs.first.contains(row) || runs.second.contains(row)) {
      origin = middle + 1;
    } else {
      seen = middle;
    }
  }
  return key - (key - origin) % (plan.tile().keys * max_of(plan.tiling.segment_tiles, 1));
}

// Opens a sequence, and closes the one before it.
template <hw::Team Team>
TS_DEVICE void start_sequence(const Draft& draft, int slice, int index, int row, int key,
                              int rows_before, int keys_before) {
  Sequence* const own = draft.sequence(slice, index);
  Team::store_each(&own->rows.begin, row);
  Team::store_each(&own->keys.begin, key);
  Team::store_each(&own->padding_row, rows_before);
  Team::store_each(&own->padding_key, keys_before);
  if (index == 0) return;
  Team::store_each(&own[-1].rows.end, rows_before);
  Team::store_each(&own[-1].keys.end, keys_before);
}

// Adds the empty sequence that ends a slice.
template <hw::Team Team>
TS_DEVICE void end_slice(const Draft& draft, int slice, int count, int row_end, int key_end) {
  const Plan& plan = draft.plan;
  if (Team::rank() != 0) return;
  start_sequence<Team>(draft, slice, count, plan.q_len, plan.kv_len, row_end, key_end);
  Team::store_each(&draft.sequence(slice, count)->rows.end, plan.q_len);
  Team::store_each(&draft.sequence(slice, count)->keys.end, plan.kv_len);
  Team::store_each(draft.sequence_counts + slice, count + 1);
}

struct MeasureChunks {
  static constexpr const char* kName = "plan_chunks";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& draft) { return draft.chunks; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int chunk) {
    const Plan& plan = draft.plan;
    const int first = chunk * draft.chunk_keys;
    ChunkReach reach{kNoHull, 0};
    for (int base = first + draft.chunk_keys - Team::kSize; base >= first; base -= Team::kSize) {
      const int key = base + Team::rank();
      const Range rows = rows_seeing_in_any(plan, slice, key);
      const int first_row = min_of(hw::scan<Team, -1>(rows.begin, Least{}), reach.rows.begin);
      if (key < plan.kv_len) {
        Team::store_each(draft.first_rows + Plan::at(slice, plan.kv_len, key), first_row);
      }
      reach = {{Team::from(first_row, 0), max_of(reach.rows.end, rows.end)},
               max_of(reach.key_end, rows.empty() ? 0 : key + 1)};
    }
    Team::store(draft.reaches + Plan::at(slice, draft.chunks, chunk),
                {team_hull<Team>(reach.rows), Team::max(reach.key_end)});
  }
};

// Runs twice: to count each chunk's sequences, and then to write them.
template <bool kWrites>
struct FindSequences {
  static constexpr const char* kName = kWrites ? "plan_sequences" : "plan_count_sequences";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& draft) { return draft.chunks; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int chunk) {
    const Plan& plan = draft.plan;
    const bool apart = plan.tiling.by_sequence;
    // Only bad offsets make more. Those join the last.
    const int most = plan.arrays.room.sequences - 1;
    Around around = look_around<Team>(draft, slice, chunk);

    const int first = chunk * draft.chunk_keys;
    for (int base = first; base < first + draft.chunk_keys; base += Team::kSize) {
      const int key = base + Team::rank();
      int* const stored = draft.first_rows + Plan::at(slice, plan.kv_len, key);
      const int first_row = min_of(key < plan.kv_len ? Team::load(stored) : kFar, around.later_row);
      const Range rows = rows_seeing_in_any(plan, slice, key);
      const int rows_before = hw::scan_before<Team>(rows.end, around.row_end, Greatest{});
      const int keys_before =
          hw::scan_before<Team>(rows.empty() ? 0 : key + 1, around.key_end, Greatest{});
      const bool starts = !rows.empty() && (apart ? rows_before <= first_row : keys_before == 0);
      if constexpr (kWrites) {
        if (key < plan.kv_len) Team::store_each(stored, first_row);
        const int index = around.sequences + Team::count_before(starts);
        if (starts && index < most) {
          start_sequence<Team>(draft, slice, index, apart ? first_row : 0,
                               first_tile_key(plan, slice, first_row, key, keys_before),
                               rows_before, keys_before);
        }
      }
      around.sequences += Team::sum(starts ? 1 : 0);
    }

    if (!kWrites) {
      Team::store(draft.starts_in_chunk + Plan::at(slice, draft.chunks, chunk), around.sequences);
    } else if (chunk == draft.chunks - 1) {
      end_slice<Team>(draft, slice, min_of(around.sequences, most),
                      apart || around.sequences == 0 ? around.row_end : plan.q_len, around.key_end);
    }
  }

 private:
  struct Around {
    int row_end;  // these three are of earlier keys
    int key_end;
    int sequences;
    int later_row;  // the first that sees a later chunk
  };

  template <hw::Team Team>
  static TS_DEVICE Around look_around(const Draft& draft, int slice, int chunk) {
    Around mine{0, 0, 0, kFar};
    for (int other = Team::rank(); other < draft.chunks; other += Team::kSize) {
      const std::int64_t at = Plan::at(slice, draft.chunks, other);
      const ChunkReach reach = hw::load_constant(draft.reaches + at);
      if (other > chunk) mine.later_row = min_of(mine.later_row, reach.rows.begin);
      if (other >= chunk) continue;
      mine.row_end = max_of(mine.row_end, reach.rows.end);
      mine.key_end = max_of(mine.key_end, reach.key_end);
      if (kWrites) mine.sequences += hw::load_constant(draft.starts_in_chunk + at);
    }
    return {Team::max(mine.row_end), Team::max(mine.key_end), Team::sum(mine.sequences),
            Team::min(mine.later_row)};
  }
};

// Bitmaps make one sequence: all rows, and the keys from the first that is seen to the last.
struct TrimCells {
  static constexpr const char* kName = "plan_trim_cells";
  static TS_HOST_DEVICE int tasks_per_slice(const Draft& /*draft*/) { return 1; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int /*task*/) {
    const Plan& plan = draft.plan;
    Range keys = kNoHull;
    for (int column = 0; column < plan.cells.across && keys.empty(); ++column) {
      keys = seen_keys<Team>(plan, slice, column);
    }
    if (keys.empty()) return end_slice<Team>(draft, slice, 0, 0, 0);
    Range last = kNoHull;
    for (int column = plan.cells.across - 1; last.empty(); --column) {
      last = seen_keys<Team>(plan, slice, column);
    }
    if (Team::rank() == 0) start_sequence<Team>(draft, slice, 0, 0, keys.begin, 0, 0);
    end_slice<Team>(draft, slice, 1, plan.q_len, last.end);
  }

 private:
  // Covers the seen keys in one column of cells. A member takes a cell.
  template <hw::Team Team>
  static TS_DEVICE Range seen_keys(const Plan& plan, int slice, int column) {
    const Range keys = extent_of_cell(column, plan.kv_len);
    const Range in_band = intersection(plan.band.rows_seeing(keys), {0, plan.q_len});
    Range seen = kNoHull;
    for (int base = in_band.begin / kCellSide; base * kCellSide < in_band.end;
         base += Team::kSize) {
      const int cell = base + Team::rank();
      const Range rows = extent_of_cell(cell, plan.q_len);
      for_each_alike(plan, slice, [&](int each) {
        if (rows.empty() || plan.cells.at(each, column, cell) == kAllHidden) return;
        int begin = keys.begin;
        while (begin < keys.end && !plan.is_seen(each, begin, rows)) ++begin;
        int end = keys.end;
        while (end > begin && !plan.is_seen(each, end - 1, rows)) --end;
        widen(seen, {begin, end});
      });
      seen = team_hull<Team>(seen);
      if (seen.size() == keys.size()) break;
    }
    return seen;
  }
};

// Gives each sequence the numbers of its first block and tile.
struct NumberTiles {
  static constexpr const char* kName = "plan_numbers";
  static constexpr int kPhases = 2;
  static TS_HOST_DEVICE int jobs(const Draft& draft) {
    return static_cast<int>(draft.plan.slice_count());
  }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int slice, int phase, int member) {
    const Plan& plan = draft.plan;
    Counts* const shares = draft.shares + Plan::at(slice, kCrew, 0);
    Counts total{hw::load_constant(draft.sequence_counts + slice), 0, 0};
    for (int other = Team::rank(); phase == 1 && other < member; other += Team::kSize) {
      const Counts earlier = Team::load(shares + other);
      total.row_blocks += earlier.row_blocks;
      total.key_tiles += earlier.key_tiles;
    }
    total = {total.sequences, Team::sum(total.row_blocks), Team::sum(total.key_tiles)};

    const Range share = share_of(total.sequences, member);
    for (int base = share.begin; base < share.end; base += Team::kSize) {
      const bool exists = base + Team::rank() < share.end;
      Sequence* const own = draft.sequence(slice, exists ? base + Team::rank() : base);
      const Counts its = exists ? counts_of<Team>(plan, own) : Counts{};
      const int block = hw::scan_before<Team>(its.row_blocks, total.row_blocks, Sum{});
      const int tile = hw::scan_before<Team>(its.key_tiles, total.key_tiles, Sum{});
      if (phase == 0 || !exists) continue;
      Team::store_each(&own->first_block, block);
      Team::store_each(&own->first_tile, tile);
    }
    if (phase == 0) Team::store(shares + member, total);
    if (phase == 1 && member == kCrew - 1) Team::store(plan.arrays.counts + slice, total);
  }

 private:
  template <hw::Team Team>
  static TS_DEVICE Counts counts_of(const Plan& plan, const Sequence* sequence) {
    const Range rows = Team::load(&sequence->rows);
    const Range keys = Team::load(&sequence->keys);
    const int padding_rows = rows.begin - Team::load(&sequence->padding_row);
    const int padding_keys = keys.begin - Team::load(&sequence->padding_key);
    return {1, plan.blocks_for(padding_rows) + plan.blocks_for(rows.size()),
            plan.tiles_for(padding_keys) + plan.tiles_for(keys.size())};
  }
};

}  // namespace tilesieve::mask
