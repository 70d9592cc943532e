// The backward kernel's scheduler. It fixes the order of every sum, and with that the result's
// bits.
#pragma once

#include "attention/common/backward_order.cuh"
#include "attention/sm90/backward/layout.cuh"
#include "attention/sm90/backward/walk.cuh"

namespace tilesieve::attn::sm90 {

// Skips the key tiles after `key_tile` that no lane's rows see, 32 at a time, and returns the last
// of them. Behind a tile of global tokens, each lane would otherwise walk through most of the mask.
TS_DEVICE int skip_unseen_tiles(const mask::Plan& plan, int slice, mask::Range rows, int key_tile) {
  const mask::Range all_rows{hw::warp_min(rows.begin), hw::warp_max(rows.end)};
  for (;; key_tile += hw::kWarpSize) {
    const int tile = key_tile + 1 + hw::lane_index();
    const std::uint32_t seen = hw::ballot(
        tile >= plan.key_tile_count() ||
        plan.classify(plan.bounds_of(slice, tile), all_rows, tile) != mask::TileClass::kEmpty);
    if (seen != 0) return key_tile + hw::lowest_bit(seen);
  }
}

// Finds a live step's place among the key tiles that reach its rows. None lies between its own and
// `last_unseen`.
TS_DEVICE void place_in_sum(const mask::Plan& plan, int last_unseen, BackwardStep& step) {
  const auto [rows, tiles] = plan.row_block(step.mask_slice, step.row_block);
  if (step.key_tile == tiles.begin) step.flags.bits |= BackwardStep::kCloses;
  step.turn = 1 + plan.next_live_tile(step.mask_slice, {rows, tiles}, last_unseen);
  if (step.turn != 0) step.flags.bits |= BackwardStep::kFollows;
}

// Claims key tiles, and queues a step for each live pair of a row block and a query head.
template <class B>
TS_DEVICE void schedule_key_tiles(const BackwardParams& params, typename B::SharedMemory& shared) {
  const mask::Plan& plan = params.plan;
  const int group = params.size.group_size();
  const int together = heads_in_flight(params, first_returning_row(plan, 0) != 0);
  QueueWriter queue(shared.queue);
  for (;;) {
    const int ticket = claim_ticket(params.workspace.tickets());
    if (ticket >= params.items) break;
    const KeyItem item = key_item_of(params, together, ticket);
    const RowWalk walk(params, item);
    const int count = walk.row_block_count() * group;

    for (int base = 0; base < count; base += hw::kWarpSize) {
      const int index = base + hw::lane_index();
      const auto [member, row_block] = walk.at(min_of(index, count - 1), group);
      const int head = item.kv_head * group + member;
      const int slice = plan.slice_of(item.batch, head, params.size.heads);
      const int last_unseen =
          item.key_tile == 0 && plan.has_intervals() && plan.mask_heads <= params.size.kv_heads
              ? skip_unseen_tiles(plan, slice, plan.rows_of(row_block), 0)
              : item.key_tile;
      const auto kind = index < count ? plan.classify(slice, plan.rows_of(row_block), item.key_tile)
                                      : mask::TileClass::kEmpty;
      const auto flags =
          StepFlags::of(index == 0, index == count - 1, kind != mask::TileClass::kWhole);
      BackwardStep step{flags, row_block, item.key_tile, slice, item.batch, head, item.kv_head, 0};
      if (flags.partial()) step.set(plan.cuts_of(slice, plan.rows_of(row_block), item.key_tile));
      if (kind == mask::TileClass::kEmpty) {
        step.flags.bits |= BackwardStep::kNoShare;
      } else {
        place_in_sum(plan, last_unseen, step);
      }
      // An item's first and last steps stay even if empty: they start its sums and store them.
      queue.push(step, kind != mask::TileClass::kEmpty || flags.first() || flags.last());
    }
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}}, hw::lane_index() == 0);
}

}  // namespace tilesieve::attn::sm90
