// The backward pass's work items, and the order in which they start. `Params` are a kernel's.
//
// A head's key tiles are handed out from the last to the first, and add into a row block's dQ in
// that same order. So a block only ever waits for an earlier ticket, whose block is already
// running: however few blocks are resident, none can deadlock.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "hw/hw.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn {

// A key tile should reach each row block a step or two after the tile before it: sooner, and it
// waits for its turn; later, and the rows have left L2. Where each tile begins at earlier rows, as
// in a causal mask, that comes of itself. Elsewhere, alternating between several heads gives the
// distance; the shorter the items, the more heads it takes. This changes no sum.
// `start_together` says that the tiles begin at the same rows, wherever their own rows begin.
template <class Params>
TS_DEVICE int heads_in_flight(const Params& params, bool start_together = false) {
  // With about 128 blocks at work, a round of 128 steps puts one step between a head's key tiles.
  constexpr int kLevelRound = 300;
  constexpr int kStaggeredRound = 64;
  const mask::Plan& plan = params.plan;
  // Each lane looks at one pair of neighbours.
  const int tile = static_cast<int>(std::int64_t{plan.key_tile_count() - 1} *
                                    (2 * hw::lane_index() + 1) / (2 * hw::kWarpSize));
  const mask::Range rows = plan.bounds_of(0, tile).seen_by;
  const mask::Range before = plan.bounds_of(0, min_of(tile + 1, plan.key_tile_count() - 1)).seen_by;
  const bool level =
      hw::count_bits(hw::ballot(before.begin <= rows.begin)) > hw::kWarpSize / 2 || start_together;

  const int row_blocks =
      plan.has_mask() ? static_cast<int>(static_cast<float>(hw::load_constant(plan.live_tiles)) *
                                         hw::reciprocal(static_cast<float>(plan.key_tile_count())))
                      : hw::shuffle(rows.size(), hw::kWarpSize / 2) / plan.tile.rows;
  const int steps = max_of(row_blocks, 1) * params.size.group_size();
  return min_of(ceil_div(level ? kLevelRound : kStaggeredRound, steps),
                params.size.batch * params.size.kv_heads);
}

struct KeyItem {
  int batch;
  int kv_head;
  int key_tile;
};

// As where all rows see a few global tokens.
TS_DEVICE bool has_long_first_tile(const mask::Plan& plan) {
  return plan.key_tile_count() > 1 &&
         plan.bounds_of(0, 0).seen_by.size() > 4 * plan.bounds_of(0, 1).seen_by.size();
}

// Heads come in sets of about `together`, whose members take turns. A long first tile would end
// the call alone, so those of all heads come last, side by side.
template <class Params>
TS_DEVICE KeyItem key_item_of(const Params& params, int together, int ticket) {
  const int last_tile = params.plan.key_tile_count() - 1;
  const int heads = params.size.batch * params.size.kv_heads;
  const auto item = [&](int head, int key_tile) {
    return KeyItem{head / params.size.kv_heads, head % params.size.kv_heads, key_tile};
  };
  const int tiles = has_long_first_tile(params.plan) ? last_tile : last_tile + 1;
  if (ticket >= heads * tiles) return item(ticket - heads * tiles, 0);

  // The last sets take one each of the heads left over.
  const int sets = (heads + together / 2) / together;
  const int size = heads / sets;
  const int in_small_sets = (sets - heads % sets) * size;
  const int base = ticket < in_small_sets * tiles ? 0 : in_small_sets;
  const int members = ticket < in_small_sets * tiles ? size : size + 1;
  const int first_head = base + (ticket / tiles - base) / members * members;
  const int within = ticket - first_head * tiles;
  return item(first_head + within % members, last_tile - within / members);
}

// The row blocks that any query head of the item's group may have to visit; at least one.
template <class Params>
TS_DEVICE mask::Range row_blocks_of(const Params& params, const KeyItem& item) {
  const mask::Plan& plan = params.plan;
  const int group = params.size.group_size();
  mask::Range rows{mask::kFar, 0};
  for (int member = hw::lane_index(); member < group; member += hw::kWarpSize) {
    const int slice = plan.slice_of(item.batch, item.kv_head * group + member, params.size.heads);
    const mask::Range seen_by = plan.bounds_of(slice, item.key_tile).seen_by;
    if (!seen_by.empty()) rows = {min_of(rows.begin, seen_by.begin), max_of(rows.end, seen_by.end)};
  }
  rows = {hw::warp_min(rows.begin), hw::warp_max(rows.end)};
  if (rows.empty()) return {0, 1};
  return {rows.begin / plan.tile.rows, ceil_div(rows.end, plan.tile.rows)};
}

}  // namespace tilesieve::attn
