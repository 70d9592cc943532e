// Where a plan's arrays lie in its storage. They have room for the most sequences that the lengths
// allow, since the host never learns how many there are.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/errors.hpp"
#include "mask/planner.hpp"
#include "mask/planner/draft.hpp"

namespace tilesieve::mask {

Counts most_counts(const Plan& outline) {
  if (!outline.has_mask()) return outline.counts(0);
  const int sequences = outline.has_cells() || !outline.tiling.by_sequence
                            ? 1
                            : std::min({outline.q_len, outline.kv_len, outline.most_sequences});
  // Each sequence and each run of padding may end in a short block or tile.
  const auto most = [&](int length, std::int64_t regular, int for_one) {
    return static_cast<int>(std::min(regular + (std::int64_t{2} * sequences + 1) * (for_one + 1),
                                     std::int64_t{length} * for_one));
  };
  return {sequences + 1,
          most(outline.q_len, outline.blocks_for(outline.q_len), outline.blocks_for(1)),
          most(outline.kv_len, outline.tiles_for(outline.kv_len), 1)};
}

Draft lay_out_plan(const Plan& outline, void* storage) {
  constexpr int kLeastChunk = 128;
  constexpr int kShortSearch = 512;  // tiles
  constexpr std::int64_t kTeams = 4096;
  const std::int64_t slices = outline.slice_count();
  Draft draft{outline};
  PlanArrays& arrays = draft.plan.arrays;
  const Counts room = arrays.room = most_counts(outline);
  if (slices * draft.item_room() > INT32_MAX / 2) {
    fail_value("a mask of ", slices, " batch entries and heads by ", outline.kv_len,
               " keys is too large to plan");
  }

  // A chunk's team reads its own keys, and a summary of each other chunk.
  draft.chunk_keys = kLeastChunk;
  while (draft.chunk_keys * draft.chunk_keys < outline.kv_len) draft.chunk_keys *= 2;
  draft.chunks = ceil_div(outline.kv_len, draft.chunk_keys);
  const int tiles = outline.tiles_for(outline.kv_len);
  while (outline.has_intervals() && draft.levels < kMostLevels &&
         tiles >> kLevelShift * draft.levels > (draft.levels == 0 ? kShortSearch : 32)) {
    ++draft.levels;
  }
  const int regular = std::max(tiles, outline.blocks_for(outline.q_len));
  draft.tasks = std::min(std::max(room.row_blocks, room.key_tiles),
                         regular + static_cast<int>(kTeams / slices));

  const auto place = [&]<class T>(T*& array, std::int64_t count) {
    array = reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(storage) + draft.bytes);
    draft.bytes += round_up<std::size_t>(sizeof(T) * count, 16);
  };
  const std::int64_t words = outline.has_cells() ? ceil_div(room.key_tiles, TileWord::kTiles) : 0;
  place(arrays.sequences, slices * room.sequences);
  place(arrays.row_blocks, slices * room.row_blocks);
  place(arrays.key_tiles, slices * room.key_tiles);
  place(arrays.sequence_of_tile, slices * room.key_tiles);
  place(arrays.tile_words, slices * room.row_blocks * words);
  place(arrays.counts, slices);
  place(arrays.workload, 1);
  place(arrays.first_items, slices + 1);
  place(arrays.longest_first, slices * draft.item_room());
  place(arrays.class_begins, kLengthClasses + 1);

  place(draft.first_rows, outline.has_cells() ? 0 : slices * outline.kv_len);
  place(draft.reaches, slices * draft.chunks);
  place(draft.starts_in_chunk, slices * draft.chunks);
  place(draft.sequence_counts, slices);
  place(draft.shares, slices * kCrew);
  for (int level = 1; level <= draft.levels; ++level) {
    place(draft.spans[level - 1], slices * draft.room_at(level));
  }
  place(draft.lengths, slices * draft.item_room());
  place(draft.tallies, kCrew);
  place(draft.class_sizes, std::int64_t{kCrew} * kLengthClasses);
  return draft;
}

std::size_t plan_bytes(const Plan& outline) { return lay_out_plan(outline, nullptr).bytes; }

}  // namespace tilesieve::mask
