// The forward kernel's producers, which feed the math warps: the scheduler, the loader and the mask
// warps.
#pragma once

#include "attention/sm90/forward/layout.cuh"

namespace tilesieve::attn::sm90 {

// Queues the live ones of an item's `tiles`. A lane classifies a tile.
template <class F, class Writer>
TS_DEVICE void queue_tiles(const mask::Plan& plan, const ForwardItem& item, mask::Range tiles,
                           bool descends, bool awaited, Writer& queue) {
  const auto tile_at = [&](int place) {
    return descends ? tiles.begin + tiles.end - 1 - place : place;
  };
  mask::Range gap = item.block.key_tiles.gap;
  if (descends) gap = {tile_at(gap.end - 1), tile_at(gap.begin - 1)};
  for (int base = tiles.begin; base < tiles.end;
       base =
           min_of(past(gap, base + hw::kWarpSize), max_of(tiles.end - 1, base + hw::kWarpSize))) {
    const int place = base + hw::lane_index();
    const int tile = tile_at(place);
    const int slice = item.keys.mask_slice;
    auto kind = mask::TileClass::kEmpty;
    std::uint32_t cuts = 0;
    if (place < min_of(tiles.end, item.tiles.end)) {
      const mask::KeyTile keys = plan.key_tile(slice, tile);
      cuts = plan.cuts(item.block.rows, keys).bits;
      if (plan.has_cells()) [[unlikely]] {
        kind = plan.classify(slice, item.block, tile);
        cuts = kind == mask::TileClass::kWhole ? 0 : cuts | mask::Cuts::kCells;
      } else {
        kind = plan.classify(item.block.rows, keys);
      }
      // The math warps apply a band themselves, where nothing else cuts the tile.
      if (cuts == mask::Cuts::kBand) cuts = 0;
    }
    // An item's first and last steps stay even if empty: they start its sums and store them.
    const bool live =
        kind != mask::TileClass::kEmpty || place == tiles.begin || place == tiles.end - 1;
    TileRun run = TileRun::of(StepFlags::of(base == tiles.begin, base + hw::kWarpSize >= tiles.end),
                              item.first_key + (tile_at(base) - item.tiles.begin) * F::kKeys, live,
                              kind != mask::TileClass::kWhole, cuts != 0);
    if (run.masked != 0) {
      hw::keep_branch();
      TS_UNROLL
      for (std::uint32_t cut = mask::Cuts::kBand; cut <= mask::Cuts::kCells; cut *= 2) {
        if (hw::warp_any(live && (cuts & cut) != 0)) run.flags.bits |= cut << TileRun::kCutsShift;
      }
    }
    if (descends) run.flags.bits |= TileRun::kDescends;
    if (awaited && run.flags.last()) run.flags.bits |= TileRun::kAwaited;
    if (run.live != 0) queue.push(run);
  }
}

// Whether an item's tiles should go from last to first, which spares it rescaling its output: ALiBi
// favours the last keys, and under a window the last rows see nothing of the first tile.
template <class F>
TS_DEVICE bool suits_descent(const ForwardParams& params, const mask::Plan& plan,
                             const ForwardItem& item) {
  constexpr int kLeastTiles = 4;  // to pay for the look at the plan
  if (F::kQuantized || params.must_ascend) return false;
  if ((F::kOptions & kAlibi) != 0 && params.modifier.has_alibi()) return true;
  return item.tiles.size() >= kLeastTiles &&
         plan.key_tile(item.keys.mask_slice, item.tiles.begin).seen_by.end < item.rows.queries.end;
}

template <class F>
TS_DEVICE void prefetch_operands(const ForwardParams& params, const ForwardItem& item) {
  if (hw::elect_one()) {
    prefetch_tile<typename F::QueryTile>(params.maps.q,
                                         {item.rows.batch, item.rows.queries, item.rows.head});
    const RowsAt keys{item.rows.batch, {item.first_key, item.keys.key_end}, item.keys.kv_head};
    prefetch_tile<typename F::KeyTile>(params.maps.k, keys);
    prefetch_tile<typename F::ValueTile>(params.maps.v, keys);
  }
}

// Takes tickets, and queues their items.
template <class F>
TS_DEVICE void schedule_row_blocks(const ForwardParams& params, typename F::SharedMemory& shared) {
  const mask::Plan plan = with_tile<F::kRows, F::kKeys>(params.plan);
  const ForwardSchedule& schedule = params.schedule;
  const ForwardSchedule::Order order = schedule.order(plan);
  const bool draws = params.tickets != nullptr;
  QueueWriter queue(shared.queue.runs);
  int parity = 0;
  unsigned number = 0;
  ForwardSchedule::Stretch stretch{};
  for (int ticket = hw::block_index(); ticket < order.tickets;) {
    const ForwardItem item = schedule.item(plan, order, ticket, stretch);
    if (params.starts_early && number == 0) prefetch_operands<F>(params, item);
    // A ticket taken early would start long after its neighbours, whose keys have then left L2; and
    // near the end, it might have gone to a block that is free sooner. Short items leave no time to
    // wait.
    const int short_tiles = order.is_level() ? 3 * TileRun::kStepsAhead : TileRun::kStepsAhead + 1;
    const bool awaited = draws && item.block.key_tiles.size() > short_tiles * item.splits;
    if (draws && !awaited) ticket = draw_ticket(params.tickets);
    ItemKeys keys = item.keys;
    if constexpr (F::kQuantized) {
      keys.sequence = item.tiles.empty() ? params.quantized.room.sequences
                                         : plan.sequence_of_tile(keys.mask_slice, item.tiles.begin);
    }
    const mask::Range tiles{item.tiles.begin, max_of(item.tiles.end, item.tiles.begin + 1)};
    const bool folds = F::kFolds && params.running_sums != nullptr && tiles.size() > 1;
    const bool descends = suits_descent<F>(params, plan, item);
    const int origin = folds ? first_tile_of_sequence(plan, item) : 0;
    for (Segment segment{tiles};;
         segment.tiles.begin = past(item.block.key_tiles.gap, segment.tiles.end)) {
      if (folds) segment = Segment::at<F::kKeys>(segment.tiles.begin, tiles, origin);
      shared.queue.rows.store(number, item.rows);
      shared.queue.keys.store(number, keys);
      shared.places.store(
          number++, params.results, item.rows,
          KeyPart::of(item.rows.split, params.results.splits, item.splits, segment.place));
      queue_tiles<F>(plan, item, segment.tiles, descends, awaited && segment.is_last(), queue);
      if (segment.is_last()) break;
    }
    if (awaited) {
      hw::stamp(hw::Stage::kWaitForReaders);
      // Survives "skip wait": an early ticket only balances the blocks less well.
      hw::wait(shared.queue.nearly_loaded, parity);
      hw::stamp(hw::Stage::kSchedule);
      parity ^= 1;
      ticket = draw_ticket(params.tickets);
    }
    ticket = hw::block_count() + hw::shuffle(ticket, 0);
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}, .live = 1});
}

// Unless the heads are a power of two, no one box holds a tile's queries, and each slab is a box.
template <class F>
TS_DEVICE void load_queries(const ForwardParams& params, const ItemRows& rows,
                            typename F::QueryTile& tile, hw::Barrier& filled) {
  const mask::HeadPacking& packing = params.plan.tiling.packing;
  TS_NO_UNROLL
  for (int index = 0; index < (packing.spread == 1 ? 1 : F::kRows / kWarpRows); ++index) {
    const Slab slab = Slab::of(rows, packing, index);
    RowCorner at = params.maps.q.corner(slab.batch, slab.queries, slab.head);
    TS_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      at[0] = panel * tile.kPanelColumns;
      hw::tma_load(tile.panel(panel) + index * kWarpRows * tile.kRowBytes, params.maps.q.map(), at,
                   filled, hw::Eviction::kFirst);
    }
  }
}

// Keeps the rings full, in the order in which the math warps ask: a step's keys come before the
// values of the step before it.
template <class F>
TS_DEVICE void load_row_block_operands(const ForwardParams& params,
                                       typename F::SharedMemory& shared) {
  ForwardSteps<Readers::kThread, F> steps(shared.queue);
  hw::RingWriter queries(shared.query_ring);
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring);
  unsigned started = 0;
  RowsAt at{};
  int sequence = 0;
  const auto next_step = [&] {
    const ForwardStep step = steps.next();
    steps.report_progress();
    if (step.flags.first()) {
      const ItemKeys item = shared.queue.keys.load(started);
      at = {shared.queue.rows.load(started).batch, {0, item.key_end}, item.kv_head};
      sequence = item.sequence;
      ++started;
    }
    at.rows.begin = step.first_key;
    return step.flags;
  };
  // Returns the barrier, which then expects `more_bytes` too.
  const auto load_keys = [&](bool exist, int more_bytes) -> hw::Barrier& {
    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = keys.acquire();
    hw::stamp(hw::Stage::kLoad);
    hw::Barrier& filled = keys.expect((exist ? F::KeyTile::kBytes : 0) + more_bytes);
    if (exist) {
      hw::load_tile(shared.keys[stage], params.maps.k.map(), at.in(params.maps.k), filled,
                    params.eviction);
    }
    return filled;
  };
  const auto load_values = [&](const RowsAt& rows, hw::Barrier& keys_filled) {
    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = F::kJoinsLoads ? values.stage() : values.acquire();
    hw::stamp(hw::Stage::kLoad);
    hw::Barrier& filled = F::kJoinsLoads ? keys_filled : values.expect(F::ValueTile::kBytes);
    if constexpr (F::kJoinsLoads) values.skip();
    RowCorner corner = rows.in(params.maps.v);
    TS_UNROLL
    for (int panel = 0; panel < F::ValueTile::kPanels; ++panel) {
      corner[0] = panel * F::ValueTile::kPanelColumns;
      hw::tma_load(shared.output.value_panel(stage, panel), params.maps.v.map(), corner, filled,
                   params.eviction);
    }
  };
  const auto refill_queries = [&](bool again) {
    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = queries.acquire();
    hw::stamp(hw::Stage::kLoad);
    if (F::kReadsQueries && again) hw::fence_async_shared();
    load_queries<F>(params, shared.queue.rows.load(started - 1), shared.queries[stage],
                    queries.expect(F::QueryTile::kBytes));
  };
  // A lone stage of queries is busy until the last scores of the item before: it must not hold
  // up the other loads.
  constexpr bool kQueriesFirst = F::kQueryStages > 1 || F::kQueriesInRegisters;

  if (next_step().stop()) return;
  // No other role touches global memory before these loads have landed.
  if (params.starts_early) hw::wait_for_previous_kernel();
  refill_queries(false);
  load_keys(true, 0);
  for (StepFlags next{}; !next.stop();) {
    const RowsAt value_rows = F::OutputProduct::values_of(params, at, sequence);
    next = next_step();
    if (kQueriesFirst && next.first()) refill_queries(true);
    if constexpr (F::kJoinsLoads) values.acquire();  // before the arrival that speaks for both
    // The math warps wait for a step's keys before they look whether there is one.
    load_values(value_rows, load_keys(!next.stop(), F::kJoinsLoads ? F::ValueTile::kBytes : 0));
    if (!kQueriesFirst && next.first()) refill_queries(true);
  }
}

// Turns intervals and bitmaps into bits. `thread` counts through the mask warps.
template <class F>
TS_DEVICE void make_tile_bits(const ForwardParams& params, typename F::SharedMemory& shared,
                              int thread) {
  using Bits = typename F::Bits;
  ForwardSteps<Readers::kWarp, F> steps(shared.queue);
  hw::RingWriter ring(shared.bit_ring);
  unsigned started = 0;
  for (StepFlags run = steps.start_run(); !run.stop(); run = steps.start_run()) {
    if (run.first()) ++started;
    for (steps.keep_only_masked(); !steps.run_has_ended(); steps.advance()) {
      hw::stamp(hw::Stage::kWaitForReaders);
      Bits& bits = shared.bits[ring.acquire()];
      hw::stamp(hw::Stage::kMask);
      TS_NO_UNROLL
      for (int maker = thread; maker < Bits::kPatches * Bits::kMakersPerPatch;
           maker += F::kMaskWarps * hw::kWarpSize) {
        bits.store(maker, Bits::make(params.plan, shared.queue.rows.load(started - 1),
                                     shared.queue.keys.load(started - 1), steps.next_first_key(),
                                     steps.cuts(), maker));
      }
      ring.publish_as_warp();
      hw::stamp(hw::Stage::kWaitForStep);
    }
  }
}

}  // namespace tilesieve::attn::sm90
