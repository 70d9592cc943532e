// The backward kernel's scheduler. It fixes the order of every sum, and with that the result's
// bits.
#pragma once

#include "attention/common/backward_order.cuh"
#include "attention/sm90/backward_layout.cuh"
#include "attention/sm90/backward_walk.cuh"

namespace tilesieve::attn::sm90 {

// Finds a live step's place among the key tiles that reach its rows.
TS_DEVICE void place_in_sum(const BackwardParams& params, BackwardStep& step) {
  const mask::Plan& plan = params.plan;
  const auto [rows, tiles] = plan.row_block(step.mask_slice, step.row_block);
  if (step.key_tile == tiles.begin) step.flags.bits |= BackwardStep::kCloses;
  step.turn = 1 + plan.next_live_tile(step.mask_slice, {rows, tiles}, step.key_tile);
}

// Claims key tiles, and queues a step for each live pair of a row block and a query head.
template <class B>
TS_DEVICE void schedule_key_tiles(const BackwardParams& params, typename B::SharedMemory& shared) {
  const mask::Plan& plan = params.plan;
  const int group = params.size.group_size();
  const int together = heads_in_flight(params, first_returning_row(plan, 0) != 0);
  QueueWriter queue(shared.queue);
  for (bool opening = true;; opening = false) {
    const int ticket = claim_ticket(params.workspace.tickets());
    if (ticket >= params.items) break;
    if (B::kLateShares && opening) {
      // Each step makes the share of the one before, so the first needs an empty one before it.
      // Survives "skip wait": a ring's first stage is free from the start.
      // Survives "skip sync_warp": the lane that writes this step also arrives.
      queue.push({.flags = {BackwardStep::kNoShare}}, hw::lane_index() == 0);
    }
    const KeyItem item = key_item_of(params, together, ticket);
    const auto keys_at = corner(item.batch, item.key_tile * B::kKeys, item.kv_head);
    if (hw::elect_one()) {
      prefetch_tile<typename B::KeyTile>(params.maps.k, keys_at);
      prefetch_tile<typename B::ValueTile>(params.maps.v, keys_at);
    }
    const RowWalk walk(params, item);
    const int count = walk.row_block_count() * group;

    for (int base = 0; base < count; base += hw::kWarpSize) {
      const int index = base + hw::lane_index();
      const auto [member, row_block] = walk.at(index, group);
      const int head = item.kv_head * group + member;
      const int slice = plan.slice_of(item.batch, head, params.size.heads);
      const auto kind = index < count ? plan.classify(slice, plan.rows_of(row_block), item.key_tile)
                                      : mask::TileClass::kEmpty;
      const auto flags =
          StepFlags::of(index == 0, index == count - 1, kind != mask::TileClass::kWhole);
      BackwardStep step{flags, item.batch, head, row_block, item.kv_head, item.key_tile, slice, 0};
      if (kind == mask::TileClass::kEmpty) {
        step.flags.bits |= BackwardStep::kNoShare;
      } else {
        place_in_sum(params, step);
        // The first to meet these rows finds them in DRAM.
        if (!step.follows()) {
          const auto rows_at = corner(item.batch, row_block * B::kRows, head);
          prefetch_tile<typename B::QueryTile>(params.maps.q, rows_at);
          prefetch_tile<typename B::DOutTile>(params.d_out_map, rows_at);
        }
      }
      // An item's first and last steps stay even if empty: they start its sums and store them.
      queue.push(step, kind != mask::TileClass::kEmpty || flags.first() || flags.last());
    }
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}}, hw::lane_index() == 0);
}

}  // namespace tilesieve::attn::sm90
