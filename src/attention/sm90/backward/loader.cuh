// The backward kernel's loader.
#pragma once

#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// Refills the rings in the order in which the math warps release them.
template <class B>
TS_DEVICE void load_key_tile_operands(const BackwardParams& params,
                                      typename B::SharedMemory& shared) {
  hw::RingReader queue(shared.queue.ring);
  const auto next_step = [&] { return pop<Readers::kThread>(shared.queue, queue); };
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring[0]);
  hw::RingWriter later_values(shared.value_ring[B::kValueTiles - 1]);
  hw::RingWriter queries(shared.query_ring);
  hw::RingWriter d_outs(shared.d_out_ring);
  constexpr int kTermBytes = TermTile<B::kRows>::kBytes;

  for (BackwardStep step = next_step(); !step.flags.stop(); step = next_step()) {
    const bool first = step.flags.first();
    const auto keys_from = [&](int key) {
      return RowsAt{step.batch, step.rows.size() == 0 ? mask::Range{} : step.keys.after(key),
                    step.head / params.group};
    };
    const auto rows_at = RowsAt{step.batch, step.rows.after(), step.head};
    // What no later step reads should make room in L2 for the sums of dQ.
    constexpr auto kOnce = hw::Eviction::kFirst;
    const auto rows_again = step.closes() ? kOnce : hw::Eviction::kNormal;
    if (first && B::kKeyStages > 1) refill(keys, shared.keys, params.maps.k, keys_from(0), kOnce);
    if (first) refill(values, shared.values[0], params.maps.v, keys_from(0), kOnce);

    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = queries.acquire();
    hw::stamp(hw::Stage::kLoad);
    if constexpr (B::kModifies) hw::fence_async_shared();
    hw::Barrier& filled = queries.expect(B::QueryTile::kBytes + kTermBytes);
    hw::load_tile(shared.queries[stage], params.maps.q.map(), rows_at.in(params.maps.q), filled,
                  rows_again);
    hw::bulk_load(hw::address_of(shared.terms[stage]),
                  params.workspace.statistics<RowTerms>(step.batch * params.size.heads + step.head,
                                                        step.rows.begin()),
                  kTermBytes, filled);
    refill(d_outs, shared.d_outs, params.d_out_map, rows_at, rows_again);

    if (first && B::kValueTiles > 1) {
      refill(later_values, shared.values[B::kValueTiles - 1], params.maps.v,
             keys_from(kWarpgroupRows), kOnce);
    }
    if (first && B::kKeyStages == 1) refill(keys, shared.keys, params.maps.k, keys_from(0), kOnce);
  }
}

}  // namespace tilesieve::attn::sm90
