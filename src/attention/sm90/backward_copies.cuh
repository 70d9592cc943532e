// The backward kernel's roles that drive the copy engine: the loader, and the writers of dQ.
#pragma once

#include "attention/sm90/backward_layout.cuh"

namespace tilesieve::attn::sm90 {

// Refills the rings in the order in which the math warps release them.
template <class B>
TS_DEVICE void load_key_tile_operands(const BackwardParams& params,
                                      typename B::SharedMemory& shared) {
  hw::RingReader queue(shared.queue.ring);
  const auto next_step = [&] { return pop<Readers::kThread>(shared.queue, queue); };
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring);
  hw::RingWriter queries(shared.query_ring);
  hw::RingWriter d_outs(shared.d_out_ring);
  constexpr int kStatisticBytes = sizeof(typename B::Statistics);

  if (B::kLateShares && next_step().flags.stop()) return;
  for (BackwardStep step = next_step(); !step.flags.stop(); step = next_step()) {
    const auto keys_at = corner(step.batch, step.key_tile * B::kKeys, step.kv_head);
    const auto rows_at = corner(step.batch, step.row_block * B::kRows, step.head);
    const bool first = step.flags.first();
    if (first && B::kKeyStages > 1) refill(keys, shared.keys, params.maps.k, keys_at);

    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = queries.acquire();
    hw::stamp(hw::Stage::kLoad);
    hw::Barrier& filled = queries.expect(B::QueryTile::kBytes + kStatisticBytes);
    hw::load_tile(shared.queries[stage], params.maps.q, rows_at, filled);
    hw::bulk_load(hw::address_of(shared.statistics[stage]),
                  params.workspace.statistics(step.batch, step.head, step.row_block),
                  kStatisticBytes, filled);
    refill(d_outs, shared.d_outs, params.d_out_map, rows_at);

    if (first) refill(values, shared.values, params.maps.v, keys_at);
    if (first && B::kKeyStages == 1) refill(keys, shared.keys, params.maps.k, keys_at);
  }
}

// The part of a piece that lies inside dQ, and where its running sum is kept.
template <class B>
struct PieceExtent {
  int slabs;
  int slab_bytes;
  float* sums;

  TS_DEVICE PieceExtent(const BackwardParams& params, const BackwardStep& step, int piece) {
    const int row = step.row_block * B::kRows + B::piece_row(piece);
    const int rows =
        clamp_to(params.size.q_len - row, 0, min_of(B::kRows - B::piece_row(piece), B::kPieceSide));
    const int columns = clamp_to(params.size.head_dim - B::piece_column(piece), 0, B::kPieceSide);
    slabs = columns == 0 ? 0 : ceil_div(rows, kWarpRows);
    slab_bytes = columns * kWarpRows * static_cast<int>(sizeof(float));
    sums = params.workspace.query_sums(step.batch, step.head, row, B::piece_column(piece));
  }
};

// Carries one warpgroup's shares of dQ, each in its turn. A row block's first share is stored, so
// nothing is zeroed beforehand; for its last, the sum so far is fetched instead, and the math warps
// finish dQ themselves, so nothing is converted afterwards.
template <class B>
TS_DEVICE void write_query_gradients(const BackwardParams& params, typename B::SharedMemory& shared,
                                     int group) {
  hw::RingReader queue(shared.queue.ring);
  const auto next_step = [&] { return pop<Readers::kThread>(shared.queue, queue); };
  hw::RingReader pieces(shared.piece_ring[group]);
  const hw::SharedAddress slabs = hw::address_of(shared.slabs[group * hw::kWarpsPerWarpgroup]);
  const int slab_stride = kWarpRows * params.size.head_dim;

  const auto turn_of = [&](const BackwardStep& step) {
    return params.workspace.turn(step.batch, step.head, step.row_block, group);
  };

  bool has_turn = false;
  for (BackwardStep step = next_step(); !step.flags.stop();) {
    const BackwardStep next = next_step();
    if (step.follows()) {
      hw::stamp(hw::Stage::kWaitForTurn);
      if (!has_turn) hw::wait_until_equal(turn_of(step), step.turn);
      hw::fence_async_global();
    }
    has_turn = false;
    TS_NO_UNROLL
    for (int piece = group; piece < B::kPieces; piece += kBackwardGroups) {
      const PieceExtent<B> extent(params, step, piece);
      const auto for_each_slab = [&](auto copy) {
        TS_NO_UNROLL
        for (int slab = 0; slab < extent.slabs; ++slab) {
          copy(extent.sums + slab * slab_stride, slabs + slab * B::Slab::kBytes);
        }
      };
      if (step.closes() && step.follows()) {
        hw::fence_async_shared();
        hw::arrive_expecting(shared.sum_loaded[group], extent.slabs * extent.slab_bytes);
        for_each_slab([&](const float* sum, hw::SharedAddress slab) {
          hw::bulk_load(slab, sum, extent.slab_bytes, shared.sum_loaded[group]);
        });
      }
      hw::stamp(hw::Stage::kWaitForShare);
      pieces.wait_filled();
      hw::stamp(hw::Stage::kAdd);
      if (step.adds()) {
        hw::fence_async_shared();  // here, since it would cost the math warps 400 cycles
        for_each_slab([&](float* sum, hw::SharedAddress slab) {
          if (step.follows()) {
            hw::bulk_add(sum, slab, extent.slab_bytes);
          } else {
            hw::bulk_store(sum, slab, extent.slab_bytes);
          }
        });
        hw::commit_stores();
        // A look at the flag takes about as long as the copies.
        if (next.follows() && piece == group) has_turn = hw::is_equal(turn_of(next), next.turn);
        hw::wait_stores_read<0>();
      }
      pieces.release();
    }
    if (step.adds()) {
      hw::stamp(hw::Stage::kStore);
      hw::wait_stores_done<0>();
      hw::store_release(turn_of(step), step.key_tile + 1);
    }
    step = next;
  }
}

}  // namespace tilesieve::attn::sm90
