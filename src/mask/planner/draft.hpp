// A plan under construction, and what its passes hand to each other.
//
// A pass has tasks, each for one team (hw/team.hpp). A pass with kPhases has kCrew teams work on
// each of its jobs, and they all finish a phase before any starts the next.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hw/team.hpp"
#include "mask/plan.hpp"

namespace tilesieve::mask {

inline constexpr int kCrew = 32;

// Bounds of 32, 32^2 and 32^3 neighbouring key tiles let a search pass over empty ones.
inline constexpr int kMostLevels = 3;
inline constexpr int kLevelShift = 5;

// Of the keys in one chunk.
struct alignas(16) ChunkReach {
  Range rows;   // covers those that see them
  int key_end;  // past the last that is seen, or 0
};

struct alignas(8) ItemLength {
  int steps;
  int urgency;  // what it is sorted by. That of key tiles never rises within a sequence.
};

// What one team of a crew found in its share.
struct alignas(16) Tally {
  std::int64_t steps;
  int longest;
  int most_urgent;
  int level;
  int out_of_order;
};

struct Draft {
  Plan plan;
  int chunks;  // of a slice's keys
  int chunk_keys;
  int levels;
  int tasks;  // for a slice's blocks or tiles, however many it has

  int* first_rows;              // [slices, kv_len]: the first that sees this key or a later one
  ChunkReach* reaches;          // [slices, chunks]
  int* starts_in_chunk;         // [slices, chunks]
  int* sequence_counts;         // [slices]
  Counts* shares;               // [slices, kCrew]
  KeyTile* spans[kMostLevels];  // [slices, room_at(level)]
  ItemLength* lengths;          // [slices, item_room()]
  Tally* tallies;               // [kCrew]
  int* class_sizes;             // [kCrew, kLengthClasses]
  std::size_t bytes;

  [[nodiscard]] TS_HOST_DEVICE int item_room() const {
    const Counts& room = plan.arrays.room;
    return plan.tiling.items == Axis::kRows ? room.row_blocks : room.key_tiles;
  }
  [[nodiscard]] TS_HOST_DEVICE int room_at(int level) const {
    return ceil_div(plan.arrays.room.key_tiles, 1 << kLevelShift * level);
  }
  // Level 0 is the tiles themselves.
  [[nodiscard]] TS_HOST_DEVICE KeyTile* span(int level, int slice, int index) const {
    return (level == 0 ? plan.arrays.key_tiles : spans[level - 1]) +
           Plan::at(slice, room_at(level), index);
  }
  [[nodiscard]] TS_HOST_DEVICE Sequence* sequence(int slice, int index) const {
    return plan.arrays.sequences + Plan::at(slice, plan.arrays.room.sequences, index);
  }
};

// With a null `storage`, good only for `bytes`.
Draft lay_out_plan(const Plan& outline, void* storage);

inline constexpr Range kNoHull{kFar, 0};

TS_DEVICE void widen(Range& hull, Range more) {
  if (!more.empty()) hull = {min_of(hull.begin, more.begin), max_of(hull.end, more.end)};
}

template <hw::Team Team>
TS_DEVICE Range team_hull(Range mine) {
  return {Team::min(mine.begin), Team::max(mine.end)};
}

// A team's share of `count` things, in whole rounds of a warp.
TS_DEVICE Range share_of(int count, int member) {
  const int each = round_up(ceil_div(count, kCrew), 32);
  return {member * each, min_of((member + 1) * each, count)};
}

struct Least {
  TS_DEVICE int operator()(int a, int b) const { return min_of(a, b); }
};
struct Greatest {
  TS_DEVICE int operator()(int a, int b) const { return max_of(a, b); }
};
struct Sum {
  TS_DEVICE int operator()(int a, int b) const { return a + b; }
};

}  // namespace tilesieve::mask
