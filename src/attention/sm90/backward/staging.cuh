// How gradients leave a math warpgroup of the backward kernel: through its staging buffer in shared
// memory, which a writer empties.
#pragma once

#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// An accumulator lies in shared memory as the quads of its registers, `threads` quads apart.
template <class Registers>
TS_DEVICE void store_quads(const Registers& values, hw::SharedAddress to, int threads,
                           int first = 0, int count = Registers::kSize, hw::Site site = {}) {
  TS_UNROLL
  for (int i = first; i < min_of(first + count, Registers::kSize); i += 4) {
    hw::store_shared(to + (i - first) * threads * int{sizeof(float)},
                     Quad{values[i], values[i + 1], values[i + 2], values[i + 3]}, site);
  }
}

template <class Registers>
TS_DEVICE Registers load_quads(hw::SharedAddress first, int threads, hw::Site site = {}) {
  Registers values;
  TS_UNROLL
  for (int i = 0; i < Registers::kSize; i += 4) {
    const auto quad = hw::load_shared<Quad>(first + i * threads * int{sizeof(float)}, site);
    TS_UNROLL
    for (int j = 0; j < 4; ++j) values[i + j] = quad[j];
  }
  return values;
}

template <class B>
class GradientStaging {
 public:
  using Piece = hw::Accumulator<kPieceSide>;

  TS_DEVICE GradientStaging(typename B::SharedMemory& shared, const MathWarp<B>& warp)
      : shared_(shared), warp_(warp), loads_(shared.staging_ring[warp.group()]) {}

  TS_DEVICE void await_empty(hw::Site site = {}) {
    hw::stamp(hw::kTracesDetail ? hw::Stage::kWaitForReaders : hw::Stage::kAdd);
    loads_.acquire(site);
  }

  // Into the empty buffer. A piece of dQ leaves as a share of the running sum, or with that sum as
  // a result.
  TS_DEVICE void stage_piece(const Piece& share, StepFlags flags, float factor) {
    if (!BackwardStep::has_share(flags)) return;
    auto& staging = shared_.staging[warp_.group()];
    const int lane = warp_.lane();
    if (BackwardStep::adds(flags)) {
      stamp_detail(hw::Stage::kAdd);
      stage_share(share, lane);
    } else {
      hw::stamp(hw::Stage::kStore);
      Piece sums = share;
      if constexpr (B::kPieces % kBackwardGroups != 0)
        hw::pin(sums);  // or ptxas spills the addresses below
      if (flags.has(BackwardStep::kFollows)) add_running_sum(sums, own_quads(lane));
      stage_panel<Element>(sums, {factor, factor}, 0, staging, lane,
                           warp_.in_group() * B::kSlabRows);
    }
    loads_.publish_as_warp();
  }

  // dK or dV, at the end of an item.
  template <int kChannels>
  TS_DEVICE void hand_over(const hw::Accumulator<kChannels>& sums, StepFlags flags, float factor) {
    if (flags.has(BackwardStep::kSplit)) return hand_over_part(sums);
    TS_UNROLL
    for (int first = 0; first < kChannels; first += B::kStagingPanels * kStagedColumns) {
      load([&](auto& staging) {
        hw::stamp(hw::Stage::kStore);
        const int lane = warp_.lane();
        TS_UNROLL
        for (int panel = 0; panel < B::kStagingPanels; ++panel) {
          if (first + panel * kStagedColumns >= kChannels) break;
          stage_panel<Element>(sums, {factor, factor}, first + panel * kStagedColumns, staging,
                               lane, panel * kWarpgroupRows + warp_.in_group() * kWarpRows);
        }
      });
    }
  }

 private:
  using Element = typename B::Element;

  // In fp32, a panel at a time.
  template <int kChannels>
  TS_DEVICE void hand_over_part(const hw::Accumulator<kChannels>& sums) {
    TS_UNROLL
    for (int first = 0; first < sums.kSize; first += Piece::kSize) {
      load([&](auto& /*staging*/) {
        hw::stamp(hw::Stage::kStore);
        store_quads(sums, own_quads(warp_.lane()), hw::kWarpSize, first, Piece::kSize);
      });
    }
  }

  // The slabs of a narrow share lie side by side, so that they leave in one copy.
  TS_DEVICE void stage_share(const Piece& share, int lane) {
    constexpr int kNarrow = B::kLastPieceColumns / 2;
    const int columns = B::share_columns(warp_.group());
    const hw::SharedAddress slab = own_quads(lane, columns);
    store_quads(share, slab, hw::kWarpSize, 0, kNarrow);
    if (columns == kPieceSide) {
      store_quads(share, slab + kNarrow * hw::kWarpSize * int{sizeof(float)}, hw::kWarpSize,
                  kNarrow);
    }
  }

  [[nodiscard]] TS_DEVICE hw::SharedAddress own_quads(int lane, int columns = kPieceSide) const {
    return hw::address_of(shared_.staging[warp_.group()]) +
           warp_.in_group() * columns * B::kColumnBytes + lane * int{sizeof(Quad)};
  }

  // Calls fill(staging) once the writer has emptied the staging buffer, and passes it back.
  template <class Fill>
  TS_DEVICE void load(Fill fill, hw::Site site = {}) {
    await_empty(site);
    fill(shared_.staging[warp_.group()]);
    loads_.publish_as_warp(site);
  }

  // Leaves the slab free for the result.
  TS_DEVICE void add_running_sum(Piece& sums, hw::SharedAddress slab) {
    hw::wait(shared_.sum_loaded[warp_.group()], sum_parity_);
    sum_parity_ ^= 1;
    const auto before = load_quads<Piece>(slab, hw::kWarpSize);
    TS_UNROLL
    for (int i = 0; i < Piece::kSize; ++i) sums[i] += before[i];
    hw::sync_warp();
  }

  typename B::SharedMemory& shared_;
  MathWarp<B> warp_;
  hw::RingWriter<1> loads_;
  int sum_parity_ = 0;
};

}  // namespace tilesieve::attn::sm90
