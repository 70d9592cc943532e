// The role of the one or two threads that keep the ring of operands full.
#pragma once

#include <cstdint>

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/sources.cuh"

namespace tilesieve::gemm::sm90 {

// Only the first row of tiles prefetches: the others have the same weights.
TS_DEVICE bool leads_column(const Params& params, const Work& work) {
  return work.token < params.order.tile_tokens;
}

template <class Config>
class OperandLoader {
 public:
  TS_DEVICE OperandLoader(const Params& params, Operands<Config>* stages,
                          Supplies<Config>& supplies, const Place& place, int turn)
      : params_(params),
        stages_(stages),
        ring_(supplies.operand_ring),
        same_tokens_(place.same_tokens),
        same_channels_(place.same_channels),
        turn_(turn) {
    if (kLoaders > 1 && turn > 0) ring_.skip();
  }

  // The work's steps `from` to `to`. Safe while the previous kernel runs: L2 stays coherent with
  // whatever that still writes.
  TS_DEVICE void prefetch_channels(const Sources<Config>& sources, int from, int to) const {
    const Work& work = sources.work;
    if (!leads_column(params_, work)) return;
    const int end = work.first_step + min_of(to, work.steps);
    TS_NO_UNROLL
    for (int step = work.first_step + from + turn_; step < end; step += kLoaders) {
      sources.channels.for_each([&](int /*row*/, const Source& source) {
        hw::tma_prefetch(*source.map, source.at(step));
      });
    }
  }

  // Calls before(step) for each of this thread's steps. In a narrow block's first lap it leaves the
  // tokens to others.
  template <class Before>
  TS_DEVICE void load(const Sources<Config>& sources, Before before) {
    const Work& work = sources.work;
    const auto eviction = params_.streams_weights ? hw::Eviction::kFirst : hw::Eviction::kNormal;
    const int end = work.first_step + work.steps;
    const int second_lap = work.first_step + Config::kStages;
    int step = work.first_step + turn_;
    TS_NO_UNROLL
    for (; step < end; step += kLoaders) {
      hw::stamp(hw::Stage::kWaitForReaders);
      before(step);
      Operands<Config>& stage = stages_[ring_.acquire()];
      hw::stamp(hw::Stage::kLoad);
      hw::Barrier& filled = ring_.expect(sources.bytes);
      sources.channels.for_each([&](int row, const Source& source) {
        copy(stage.channels, row, *source.map, source.at(step), filled, same_channels_, eviction);
      });
      if (!Config::kVariant.quantizes && (Config::kWide || step >= second_lap)) {
        copy(stage.tokens, sources.token_row, *sources.tokens.map, sources.tokens.at(step), filled,
             same_tokens_, hw::Eviction::kNormal);
      }
      if (kLoaders > 1) ring_.skip();
    }
    if (kLoaders > 1) turn_ = step - end;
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
  std::uint16_t same_tokens_;
  std::uint16_t same_channels_;
  int turn_;  // the steps that the other loader has before this one's next
};

}  // namespace tilesieve::gemm::sm90
