// Where a plan's arrays lie in its storage.
#include <cstddef>
#include <cstdint>

#include "mask/planner.hpp"
#include "mask/planner_steps.hpp"

namespace tilesieve::mask {
namespace {

std::int64_t tile_word_count(const Plan& plan) {
  return plan.has_cells() ? plan.slice_count() * plan.row_block_count() * plan.words_across() : 0;
}

}  // namespace

std::size_t plan_bytes(const Plan& outline) {
  const std::size_t per_slice = outline.key_tile_count() * sizeof(KeyTileBounds) +
                                outline.row_block_count() * (2 * sizeof(RowBlock) + sizeof(int)) +
                                sizeof(std::int64_t);
  return outline.slice_count() * per_slice + tile_word_count(outline) * sizeof(TileWord);
}

Draft lay_out_plan(const Plan& outline, void* storage) {
  const std::int64_t slices = outline.slice_count();
  const std::int64_t blocks = slices * outline.row_block_count();
  // In order of falling alignment, so that nothing needs padding.
  Draft draft{outline};
  draft.bounds = static_cast<KeyTileBounds*>(storage);
  draft.row_blocks = reinterpret_cast<RowBlock*>(draft.bounds + slices * outline.key_tile_count());
  draft.longest_first = draft.row_blocks + blocks;
  draft.live_tiles = reinterpret_cast<std::int64_t*>(draft.longest_first + blocks);
  draft.tile_words = reinterpret_cast<TileWord*>(draft.live_tiles + slices);
  draft.live_in_block = reinterpret_cast<int*>(draft.tile_words + tile_word_count(outline));
  if (outline.has_cells()) draft.plan.tile_words = draft.tile_words;
  draft.plan.bounds = draft.bounds;
  draft.plan.row_blocks = draft.row_blocks;
  draft.plan.longest_first = draft.longest_first;
  draft.plan.live_tiles = draft.live_tiles;
  return draft;
}

}  // namespace tilesieve::mask
