// The role of the one or two threads that keep the ring of operands full.
#pragma once

#include <cstdint>

#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

// Calls visit(row in the tile, map, coordinates) for a block's part of a step's channels, which
// begins at `first_row`.
template <class Config, class Visit>
TS_DEVICE void for_each_channel_box(const Params& params, bool gated, const Work& work,
                                    int first_row, int step, Visit visit) {
  constexpr int kHalf = Config::kChannels / 2;
  const auto visit_row = [&](int row) {
    const bool is_up = gated && row >= kHalf;
    const bool batched = (is_up ? params.problem.up : params.problem.b).matrix.batch_stride != 0;
    const int channel = work.channel + row - (is_up ? kHalf : 0);
    visit(row, params.channels[is_up ? 1 : 0],
          {step * kStepDepth, channel, batched ? work.batch : 0});
  };
  visit_row(first_row);
  if (gated && (!Config::kWide || params.schedule.cluster_m == 1)) visit_row(kHalf);
}

// Only the first row of tiles prefetches: the others have the same weights.
TS_DEVICE bool leads_column(const Params& params, const Work& work) {
  return work.token < params.order.tile_tokens;
}

TS_DEVICE void prefetch_tensor_maps(const Params& params) {
  if (params.token_box > 0) hw::prefetch_tensor_map(params.tokens);
  hw::prefetch_tensor_map(params.channels[0]);
  if (params.problem.gated) hw::prefetch_tensor_map(params.channels[1]);
}

// Blocks with the same tokens each fetch a part of them for all, and likewise with channels.
template <class Config>
class OperandLoader {
 public:
  TS_DEVICE OperandLoader(const Params& params, Operands<Config>* stages,
                          Supplies<Config>& supplies, const Place& place, int turn)
      : params_(params),
        stages_(stages),
        ring_(supplies.operand_ring),
        token_row_(place.n * params.token_box),
        channel_row_(place.m * params.channel_box),
        same_tokens_(place.same_tokens),
        same_channels_(place.same_channels),
        turn_(turn) {
    if (kLoaders > 1 && turn > 0) ring_.skip();
  }

  // The work's steps `from` to `to`. Safe while the previous kernel runs: L2 stays coherent with
  // whatever that still writes.
  TS_DEVICE void prefetch_channels(const Work& work, int from, int to) const {
    if (!leads_column(params_, work)) return;
    const int end = work.first_step + min_of(to, work.steps);
    TS_NO_UNROLL
    for (int step = work.first_step + from + turn_; step < end; step += kLoaders) {
      for_each_channel_box<Config>(
          params_, params_.problem.gated, work, channel_row_, step,
          [](int /*row*/, const auto& map, hw::Coordinates<3> at) { hw::tma_prefetch(map, at); });
    }
  }

  // Calls before(step) for each of this thread's steps.
  template <class Before>
  TS_DEVICE void load(const Work& work, Before before) {
    // The loop is short only where it knows whether it is gated.
    if (Config::kCanGate && params_.problem.gated) return load_steps(work, true, before);
    load_steps(work, false, before);
  }

  // Waits for the last releases, which other blocks send to this one's barriers.
  TS_DEVICE void drain() {
    TS_NO_UNROLL
    for (int stage = turn_; stage < Config::kStages; stage += kLoaders) {
      ring_.acquire();
      // Survives "skip arrive": no reader is left, and only the step to the next stage matters.
      ring_.publish();
      if (kLoaders > 1) ring_.skip();
    }
  }

 private:
  static constexpr int kLoaders = Config::kOperandWarps;

  template <class Before>
  TS_DEVICE void load_steps(const Work& work, bool gated, Before before) {
    const int token_batch = params_.problem.a.matrix.batch_stride == 0 ? 0 : work.batch;
    const auto eviction = params_.streams_weights ? hw::Eviction::kFirst : hw::Eviction::kNormal;
    const int token_rows = Config::kWide ? Config::kTokens : params_.token_box;
    const int end = work.first_step + work.steps;
    int step = work.first_step + turn_;
    TS_NO_UNROLL
    for (; step < end; step += kLoaders) {
      hw::stamp(hw::Stage::kWaitForReaders);
      before(step);
      Operands<Config>& stage = stages_[ring_.acquire()];
      hw::stamp(hw::Stage::kLoad);
      hw::Barrier& filled = ring_.expect(sizeof(stage.channels) + token_rows * kStepDepth);
      for_each_channel_box<Config>(params_, gated, work, channel_row_, step,
                                   [&](int row, const auto& map, hw::Coordinates<3> at) {
                                     copy(stage.channels, row, map, at, filled, same_channels_,
                                          eviction);
                                   });
      if constexpr (!Config::kVariant.quantizes) {
        copy(stage.tokens, token_row_, params_.tokens,
             {step * kStepDepth, work.token + token_row_, token_batch}, filled, same_tokens_,
             hw::Eviction::kNormal);
      }
      if (kLoaders > 1) ring_.skip();
    }
    if (kLoaders > 1) turn_ = step - end;
  }

  template <class Tile>
  static TS_DEVICE void copy(Tile& tile, int row, const hw::TensorMap& map, hw::Coordinates<3> at,
                             hw::Barrier& filled, std::uint16_t blocks, hw::Eviction eviction) {
    const hw::SharedAddress to = tile.panel(0) + row * Tile::kRowBytes;
    if (Config::kWide && (blocks & (blocks - 1)) != 0) {
      hw::tma_multicast(to, map, at, filled, blocks, eviction);
    } else {
      hw::tma_load(to, map, at, filled, eviction);
    }
  }

  const Params& params_;
  Operands<Config>* stages_;
  hw::RingWriter<Config::kStages> ring_;
  int token_row_;  // where this block's parts begin in a tile
  int channel_row_;
  std::uint16_t same_tokens_;
  std::uint16_t same_channels_;
  int turn_;  // the steps that the other loader has before this one's next
};

}  // namespace tilesieve::gemm::sm90
