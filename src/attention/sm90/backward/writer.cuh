// The backward kernel's writers. Each empties one math warpgroup's staging buffer with the copy
// engine, so that no math warp waits for global memory.
#pragma once

#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// The part of a piece that lies inside dQ, as runs of bytes in its slabs and in the running sum.
template <class B>
class PieceCopies {
 public:
  TS_DEVICE PieceCopies(const BackwardParams& params, const BackwardStep& step, int piece) {
    const int rows = clamp_to(step.rows.size() - B::piece_row(piece), 0, kPieceSide);
    const int slabs = ceil_div(rows, kWarpRows);
    const int columns = clamp_to(params.size.head_dim - B::piece_column(piece), 0, kPieceSide);
    slab_bytes_ = columns * B::kColumnBytes;
    bytes_ = slabs * slab_bytes_;
    sums_ = params.workspace.query_sums(step.slab + B::piece_row(piece) / kWarpRows,
                                        slabs * B::piece_column(piece));
  }

  [[nodiscard]] TS_DEVICE int bytes() const { return bytes_; }

  // Calls copy(sums, slab, bytes) for each run, where each slab has room for `columns`.
  template <class Copy>
  TS_DEVICE void for_each(hw::SharedAddress slab, int columns, Copy copy) const {
    const int stride = columns * B::kColumnBytes;
    // Each copy costs the writer over 100 cycles, so full slabs go as one.
    const int run = slab_bytes_ == stride ? bytes_ : slab_bytes_;
    TS_NO_UNROLL
    for (int done = 0; done < bytes_; done += run, slab = slab + stride) {
      copy(sums_ + done / static_cast<int>(sizeof(float)), slab, run);
    }
  }

 private:
  int bytes_;
  int slab_bytes_;
  float* sums_;
};

// Shares of dQ go each in its turn. A row block's first share is stored, so nothing is zeroed
// beforehand; for its last, the sum so far is fetched instead, and the math warps finish dQ
// themselves, so nothing is converted afterwards.
template <class B>
class GradientWriter {
 public:
  TS_DEVICE GradientWriter(const BackwardParams& params, typename B::SharedMemory& shared,
                           int group)
      : params_(params),
        shared_(shared),
        group_(group),
        steps_(shared.queue.ring),
        loads_(shared.staging_ring[group]) {}

  TS_DEVICE void run() {
    for (Share next = look_ahead(); !next.step.flags.stop();) {
      const auto [step, first_piece, has_turn] = next;
      if (B::Pipeline::kKeyGradientsFirst && step.flags.last()) send_key_gradients(step);
      if (!has_turn) {
        pass_turn();
        hw::stamp(hw::Stage::kWaitForTurn);
        hw::wait_until_equal(turn_of(step), step.turn);
      }
      hw::fence_async_global();
      TS_NO_UNROLL
      for (int piece = group_; piece < B::kPieces; piece += kBackwardGroups) {
        const bool first = B::kPieces == kBackwardGroups || piece == group_;
        const auto copies = first ? first_piece : PieceCopies<B>(params_, step, piece);
        if (step.closes() && step.follows()) fetch_sum(copies);
        pass_turn();
        if (step.adds()) add_share(step, copies);
        // All its waits in a row would outlast a step, so it looks ahead while a copy runs.
        if (first) next = look_ahead();
        if (step.closes()) send_query_gradients(step, piece);
        if (BackwardStep::has_share(step.flags)) release_staging();
        if (B::kPieces == kBackwardGroups) break;
      }
      if (step.adds()) held_turn_ = {turn_of(step), step.next_turn()};
      if (!B::Pipeline::kKeyGradientsFirst && step.flags.last()) send_key_gradients(step);
    }
    pass_turn();
  }

 private:
  struct Share {
    BackwardStep step;
    PieceCopies<B> first_piece;
    bool has_turn;
  };

  TS_DEVICE Share look_ahead() {
    const BackwardStep step = pop<Readers::kThread>(shared_.queue, steps_);
    return {
        step, {params_, step, group_}, !step.follows() || hw::is_equal(turn_of(step), step.turn)};
  }

  [[nodiscard]] TS_DEVICE int* turn_of(const BackwardStep& step) const {
    return params_.workspace.turn(step.slab, group_);
  }

  [[nodiscard]] TS_DEVICE hw::SharedAddress staging_row(int row) const {
    return hw::address_of(shared_.staging[group_]) + row * B::Staging::kRowBytes;
  }

  // Once the last share has arrived. That takes long, so only a fetch may come first.
  TS_DEVICE void pass_turn() {
    if (held_turn_.counter == nullptr) return;
    hw::stamp(hw::Stage::kStore);
    hw::wait_stores_done<0>();
    hw::store_release(held_turn_.counter, held_turn_.next);
    held_turn_ = {};
  }

  TS_DEVICE void await_load(hw::Site site = {}) {
    hw::stamp(hw::Stage::kWaitForShare);
    loads_.wait_filled(site);
    hw::stamp(hw::Stage::kAdd);
    hw::fence_async_shared(site);  // here, since it would cost the math warps 400 cycles
  }

  TS_DEVICE void release_staging(hw::Site site = {}) {
    hw::stamp(hw::Stage::kAdd);
    hw::wait_stores_read<0>(site);
    loads_.release(site);
  }

  TS_DEVICE void add_share(const BackwardStep& step, const PieceCopies<B>& copies) {
    await_load();
    copies.for_each(staging_row(0), B::share_columns(group_),
                    [&](float* sums, hw::SharedAddress slab, int bytes) {
                      if (step.follows()) {
                        hw::bulk_add(sums, slab, bytes);
                      } else {
                        hw::bulk_store(sums, slab, bytes);
                      }
                    });
    hw::commit_stores();
  }

  TS_DEVICE void fetch_sum(const PieceCopies<B>& copies) {
    hw::Barrier& loaded = shared_.sum_loaded[group_];
    hw::arrive_expecting(loaded, copies.bytes());
    copies.for_each(staging_row(0), kPieceSide,
                    [&](const float* sums, hw::SharedAddress slab, int bytes) {
                      hw::bulk_load(slab, sums, bytes, loaded);
                    });
  }

  // The maps clip rows and channels that do not exist.
  TS_DEVICE void send(const RowMap& map, const RowsAt& rows, int channel, int from_row,
                      hw::Site site = {}) const {
    RowCorner at = rows.in(map);
    at[0] = channel;
    hw::tma_store(map.map(), at, staging_row(from_row), hw::Eviction::kFirst, site);
  }

  TS_DEVICE void send_query_gradients(const BackwardStep& step, int piece) {
    await_load();
    TS_UNROLL
    for (int slab = 0; slab < hw::kWarpsPerWarpgroup; ++slab) {
      const int row = B::piece_row(piece) + slab * kWarpRows;
      if (row >= step.rows.size()) break;
      send(params_.d_q_map, RowsAt{step.batch, step.rows.after(row), step.head},
           B::piece_column(piece), slab * B::kSlabRows);
    }
    hw::commit_stores();
  }

  TS_DEVICE void send_key_gradients(const BackwardStep& step) {
    pass_turn();
    if (!B::Pipeline::kSplitsProducts || group_ == 1)
      send_panels<B::kHeadDim>(params_.d_k_map, step, 0);
    if (!B::Pipeline::kSplitsProducts || group_ == 0)
      send_panels<B::kValueDim>(params_.d_v_map, step, B::kPiecesAcross);
  }

  template <int kChannels>
  TS_DEVICE void send_panels(const RowMap& map, const BackwardStep& step, int first_panel) {
    constexpr int kPanels = ceil_div(kChannels, kStagedColumns);
    const int key = B::first_key_of(group_);
    if (step.flags.has(BackwardStep::kSplit)) {
      first_panel += key / kWarpgroupRows * B::kPanels;
      TS_NO_UNROLL
      for (int panel = first_panel; panel < first_panel + kPanels; ++panel) {
        await_load();
        hw::bulk_store(params_.workspace.partial_panel(step.slot(), panel), staging_row(0),
                       B::Staging::kBytes);
        hw::commit_stores();
        release_staging();
      }
      return;
    }
    const RowsAt at{step.batch, step.keys.after(key), step.head / params_.group};
    TS_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel % B::kStagingPanels == 0) await_load();
      send(map, at, panel * kStagedColumns, panel % B::kStagingPanels * kWarpgroupRows);
      if (panel % B::kStagingPanels == B::kStagingPanels - 1 || panel == kPanels - 1) {
        hw::commit_stores();
        release_staging();
      }
    }
  }

  const BackwardParams& params_;
  typename B::SharedMemory& shared_;
  int group_;
  hw::RingReader<kBackwardQueueDepth> steps_;
  hw::RingReader<1> loads_;  // of the staging buffer
  struct {
    int* counter;
    int next;
  } held_turn_{};
};

}  // namespace tilesieve::attn::sm90
