// The forward kernel's roles that feed the math warps: the scheduler, the loader and the mask
// warps.
#pragma once

#include "attention/common/forward_order.cuh"
#include "attention/sm90/forward/layout.cuh"

namespace tilesieve::attn::sm90 {

// Claims work items, and queues their live tiles. A lane classifies a tile.
template <class F>
TS_DEVICE void schedule_row_blocks(const ForwardParams& params, typename F::SharedMemory& shared) {
  const mask::Plan& plan = params.plan;
  QueueWriter queue(shared.queue);
  for (int ticket = hw::block_index(); ticket < params.items;) {
    const auto [batch, head, rank, split] = item_of(params, ticket);
    const int kv_head = head / params.size.group_size();
    const int slice = plan.slice_of(batch, head, params.size.heads);
    const auto [rows, live_span] = plan.row_block_by_rank(slice, rank);
    const mask::Range tiles = key_tiles_of(params, live_span, split);
    if (params.starts_early && ticket < hw::block_count()) {
      // Only hints may come before the wait. All other roles wait for the first step.
      if (hw::elect_one()) {
        prefetch_tile<typename F::QueryTile>(
            params.maps.q, corner(batch, rows.begin, head, params.division.pack_shift));
        const auto keys_at = corner(batch, tiles.begin * F::kKeys, kv_head);
        prefetch_tile<typename F::KeyTile>(params.maps.k, keys_at);
        prefetch_tile<typename F::ValueTile>(params.maps.v, keys_at);
      }
      hw::wait_for_previous_kernel();
    }
    const RowWork work{.batch = batch,
                       .head = head,
                       .first_row = rows.begin,
                       .row_count = rows.size() << params.division.pack_shift,
                       .out_batch = batch * params.division.splits + split,
                       .mask_slice = slice,
                       .kv_head = kv_head};

    for (int base = tiles.begin; base < tiles.end; base += hw::kWarpSize) {
      const int tile = base + hw::lane_index();
      const auto kind = tile < min_of(tiles.end, live_span.end) ? plan.classify(slice, rows, tile)
                                                                : mask::TileClass::kEmpty;
      // An item's first and last steps stay even if empty: they start its sums and store them.
      const bool live =
          kind != mask::TileClass::kEmpty || tile == tiles.begin || tile == tiles.end - 1;
      const TileRun run{
          StepFlags::of(base == tiles.begin, base + hw::kWarpSize >= tiles.end, false),
          hw::ballot(live), hw::ballot(kind != mask::TileClass::kWhole), base, work};
      // Survives "skip sync_warp": the lane that writes a run also arrives.
      queue.push(run, run.live != 0 && hw::lane_index() == 0);
    }
    ticket =
        hw::block_count() + (params.tickets == nullptr ? ticket : claim_ticket(params.tickets));
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}, .live = 1}, hw::lane_index() == 0);
}

// Keeps the rings full, in the order in which the math warps ask: a step's keys come before the
// values of the step before it.
template <class F>
TS_DEVICE void load_row_block_operands(const ForwardParams& params,
                                       typename F::SharedMemory& shared) {
  ForwardSteps<Readers::kThread> steps(shared.queue);
  hw::RingWriter queries(shared.query_ring);
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring);
  const auto load_keys = [&](const ForwardStep& step) {
    refill(keys, shared.keys, params.maps.k,
           corner(step.batch, step.key_tile * F::kKeys, step.kv_head), params.eviction);
  };
  const auto load_queries = [&](const ForwardStep& step, bool again = true) {
    refill(queries, shared.queries, params.maps.q,
           corner(step.batch, step.first_row, step.head, params.division.pack_shift),
           hw::Eviction::kFirst, F::kQueriesInRegisters && again);
  };
  // A lone stage of queries is busy until the last scores of the item before: it must not hold
  // up the other loads.
  constexpr bool kQueriesFirst = F::kQueryStages > 1 || F::kQueriesInRegisters;

  ForwardStep step = steps.next();
  load_queries(step, false);
  load_keys(step);
  while (!step.flags.stop()) {
    const ForwardStep next = steps.next();
    if (kQueriesFirst && next.flags.first()) load_queries(next);
    if (next.flags.stop()) {
      // The math warps wait for a step's keys before they look whether there is one.
      keys.acquire();
      keys.publish();
    } else {
      load_keys(next);
    }
    refill(values, shared.values, params.maps.v, F::OutputProduct::corner_of(params, step),
           params.eviction);
    if (!kQueriesFirst && next.flags.first()) load_queries(next);
    step = next;
  }
}

// Turns each partial tile's intervals into bits. `thread` counts through the mask warps.
template <class F>
TS_DEVICE void make_tile_bits(const ForwardParams& params, typename F::SharedMemory& shared,
                              int thread) {
  using Bits = typename F::Bits;
  ForwardSteps<Readers::kWarp> steps(shared.queue);
  hw::RingWriter ring(shared.bit_ring);
  for (ForwardStep step = steps.next(); !step.flags.stop(); step = steps.next()) {
    if (!step.flags.partial()) continue;
    hw::stamp(hw::Stage::kWaitForReaders);
    Bits& bits = shared.bits[ring.acquire()];
    hw::stamp(hw::Stage::kMask);
    TS_NO_UNROLL
    for (int maker = thread; maker < Bits::kPatches * Bits::kMakersPerPatch;
         maker += F::kMaskWarps * hw::kWarpSize) {
      bits.store(maker, Bits::make(params.plan, step.mask_slice, step.first_row,
                                   step.key_tile * F::kKeys, params.division.pack_shift, maker));
    }
    ring.publish_as_warp();
    hw::stamp(hw::Stage::kWaitForStep);
  }
}

}  // namespace tilesieve::attn::sm90
