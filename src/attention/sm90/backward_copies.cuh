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

// The part of a piece that lies inside dQ, as runs of bytes in its slabs and in the running sum.
template <class B>
class PieceCopies {
 public:
  TS_DEVICE PieceCopies(const BackwardParams& params, const BackwardStep& step, int piece) {
    const int row = step.row_block * B::kRows + B::piece_row(piece);
    const int rows =
        clamp_to(params.size.q_len - row, 0, min_of(B::kRows - B::piece_row(piece), B::kPieceSide));
    const int slabs = ceil_div(rows, kWarpRows);
    const int columns = clamp_to(params.size.head_dim - B::piece_column(piece), 0, B::kPieceSide);
    bytes_ = slabs * columns * kColumnBytes;
    // Each copy costs the writer over 100 cycles, so full slabs go as one.
    run_bytes_ = columns == B::kPieceSide ? bytes_ : columns * kColumnBytes;
    sums_ = params.workspace.query_sums(step.batch, step.head, row, slabs * B::piece_column(piece));
  }

  [[nodiscard]] TS_DEVICE int bytes() const { return bytes_; }

  // Calls copy(sums, slab, bytes) for each run.
  template <class Copy>
  TS_DEVICE void for_each(hw::SharedAddress slab, Copy copy) const {
    TS_NO_UNROLL
    for (int done = 0; done < bytes_; done += run_bytes_, slab = slab + B::Slab::kBytes) {
      copy(sums_ + done / static_cast<int>(sizeof(float)), slab, run_bytes_);
    }
  }

 private:
  static constexpr int kColumnBytes = kWarpRows * sizeof(float);

  int bytes_;
  int run_bytes_;
  float* sums_;
};

// Carries one warpgroup's shares of dQ, each in its turn. A row block's first share is stored, so
// nothing is zeroed beforehand; for its last, the sum so far is fetched instead, and the math warps
// finish dQ themselves, so nothing is converted afterwards.
//
// All its waits in a row would outlast a step, so it looks ahead while a copy runs.
template <class B>
TS_DEVICE void write_query_gradients(const BackwardParams& params, typename B::SharedMemory& shared,
                                     int group) {
  hw::RingReader queue(shared.queue.ring);
  hw::RingReader pieces(shared.piece_ring[group]);
  const hw::SharedAddress slabs = hw::address_of(shared.slabs[group * hw::kWarpsPerWarpgroup]);

  struct Share {
    BackwardStep step;
    PieceCopies<B> first_piece;
    int* turn;
    bool has_turn;
  };
  const auto look_ahead = [&] {
    const BackwardStep step = pop<Readers::kThread>(shared.queue, queue);
    int* const turn = params.workspace.turn(step.batch, step.head, step.row_block, group);
    return Share{
        step, {params, step, group}, turn, !step.follows() || hw::is_equal(turn, step.turn)};
  };

  for (Share next = look_ahead(); !next.step.flags.stop();) {
    const auto [step, first_piece, turn, has_turn] = next;
    hw::stamp(hw::Stage::kWaitForTurn);
    if (!has_turn) hw::wait_until_equal(turn, step.turn);
    hw::fence_async_global();
    TS_NO_UNROLL
    for (int piece = group; piece < B::kPieces; piece += kBackwardGroups) {
      const bool first = B::kPieces == kBackwardGroups || piece == group;
      const auto copies = first ? first_piece : PieceCopies<B>(params, step, piece);
      if (step.adds()) {
        hw::stamp(hw::Stage::kWaitForShare);
        pieces.wait_filled();
        hw::stamp(hw::Stage::kAdd);
        hw::fence_async_shared();  // here, since it would cost the math warps 400 cycles
        copies.for_each(slabs, [&](float* sums, hw::SharedAddress slab, int bytes) {
          if (step.follows()) {
            hw::bulk_add(sums, slab, bytes);
          } else {
            hw::bulk_store(sums, slab, bytes);
          }
        });
        hw::commit_stores();
      } else if (step.closes() && step.follows()) {
        hw::fence_async_shared();
        hw::arrive_expecting(shared.sum_loaded[group], copies.bytes());
        copies.for_each(slabs, [&](const float* sums, hw::SharedAddress slab, int bytes) {
          hw::bulk_load(slab, sums, bytes, shared.sum_loaded[group]);
        });
      }
      if (first) next = look_ahead();
      hw::stamp(step.adds() ? hw::Stage::kAdd : hw::Stage::kWaitForShare);
      if (step.adds()) {
        hw::wait_stores_read<0>();
      } else {
        pieces.wait_filled();
      }
      pieces.release();
      if (B::kPieces == kBackwardGroups) break;
    }
    if (step.adds()) {
      hw::stamp(hw::Stage::kStore);
      hw::wait_stores_done<0>();
      hw::store_release(turn, step.key_tile + 1);
    }
  }
}

}  // namespace tilesieve::attn::sm90
