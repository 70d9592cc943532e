// The forward kernel's roles that feed the math warps: the scheduler, the loader and the mask
// warps.
#pragma once

#include "attention/sm90/forward_layout.cuh"

namespace tilesieve::attn::sm90 {

struct ItemIndex {
  int head;  // counted across the batch
  int rank;  // of the row block, longest first
};

// Heads run a few at a time, so that their keys stay in L2. The closing heads run all together,
// longest items first, so that the blocks finish together.
TS_DEVICE ItemIndex item_of(const ForwardParams& params, int ticket) {
  const int blocks = params.plan.row_block_count();
  const int opening_heads = params.size.batch * params.size.heads - params.closing_heads;
  const bool closing = ticket >= opening_heads * blocks;
  const int together = closing ? params.closing_heads : params.heads_together;
  const int first_head = closing ? opening_heads : ticket / (together * blocks) * together;
  const int within = ticket - first_head * blocks;
  return {first_head + within % together, within / together};
}

// Claims work items, and queues a step for each of their live tiles. A lane classifies a tile.
template <class F>
TS_DEVICE void schedule_row_blocks(const ForwardParams& params, typename F::SharedMemory& shared) {
  const mask::Plan& plan = params.plan;
  StepWriter queue(shared.queue);
  for (int ticket = hw::block_index(); ticket < params.items;) {
    const ItemIndex item = item_of(params, ticket);
    const int batch = item.head / params.size.heads;
    const int head = item.head % params.size.heads;
    const int kv_head = head / params.size.group_size();
    const int slice = plan.slice_of(batch, head, params.size.heads);
    const auto [rows, live_span] = plan.row_block_by_rank(slice, item.rank);
    if (F::kPrefetch)
      prefetch_tile<typename F::QueryTile>(params.maps.q, corner(batch, rows.begin, head));
    // Rows that see nothing take one hidden tile, which gives them their zeros.
    const mask::Range tiles{live_span.begin, max_of(live_span.end, 1)};

    for (int base = tiles.begin; base < tiles.end; base += hw::kWarpSize) {
      const int tile = base + hw::lane_index();
      const auto kind =
          tile < tiles.end ? plan.classify(slice, rows, tile) : mask::TileClass::kEmpty;
      const auto flags = StepFlags::of(tile == tiles.begin, tile == tiles.end - 1,
                                       kind != mask::TileClass::kWhole);
      queue.push({flags, batch, head, rows.begin, rows.size(), kv_head, tile * F::kKeys, slice},
                 kind != mask::TileClass::kEmpty || flags.first());
    }
    if (params.items <= hw::block_count()) break;
    ticket = hw::block_count() + claim_ticket(params.tickets);
  }
  queue.stop();
}

// Keeps the rings full, in the order in which the math warps ask: a step's keys come before the
// values of the step before it.
template <class F>
TS_DEVICE void load_row_block_operands(const ForwardParams& params,
                                       typename F::SharedMemory& shared) {
  StepReader queue(shared.queue);
  hw::RingWriter queries(shared.query_ring);
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring);
  const auto keys_of = [](const ForwardStep& step) {
    return corner(step.batch, step.first_key, step.kv_head);
  };
  const auto load_queries = [&](const ForwardStep& step) {
    refill(queries, shared.queries, params.maps.q, corner(step.batch, step.first_row, step.head));
  };
  // A lone stage of queries is busy until the last scores of the item before: it must not hold
  // up the other loads.
  constexpr bool kQueriesFirst = F::kQueryStages > 1 || F::kQueriesInRegisters;

  ForwardStep step = queue.pop();
  load_queries(step);
  refill(keys, shared.keys, params.maps.k, keys_of(step));
  while (!step.flags.stop()) {
    const ForwardStep next = queue.pop();
    if (!next.flags.stop()) refill(keys, shared.keys, params.maps.k, keys_of(next));
    if (kQueriesFirst && next.flags.first()) load_queries(next);
    refill(values, shared.values, params.maps.v, keys_of(step));
    if (!kQueriesFirst && next.flags.first()) load_queries(next);
    step = next;
  }
}

// Turns each partial tile's intervals into bits. `thread` counts through the mask warps.
template <class F>
TS_DEVICE void make_tile_bits(const ForwardParams& params, typename F::SharedMemory& shared,
                              int thread) {
  using Bits = typename F::Bits;
  StepReader queue(shared.queue);
  hw::RingWriter ring(shared.bit_ring);
  for (ForwardStep step = queue.pop_as_warp(); !step.flags.stop(); step = queue.pop_as_warp()) {
    if (!step.flags.partial()) continue;
    Bits& bits = shared.bits[ring.acquire()];
    TS_NO_UNROLL
    for (int maker = thread; maker < Bits::kPatches * Bits::kMakersPerPatch;
         maker += F::kMaskWarps * hw::kWarpSize) {
      bits.store(maker,
                 Bits::make(params.plan, step.mask_slice, step.first_row, step.first_key, maker));
    }
    ring.publish_as_warp();
  }
}

}  // namespace tilesieve::attn::sm90
