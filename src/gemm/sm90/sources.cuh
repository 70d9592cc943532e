// Which boxes a block copies of a tile's operands. Blocks with the same tokens each fetch a part of
// them for all, and likewise with channels.
#pragma once

#include "gemm/sm90/block.cuh"
#include "hw/hints.cuh"

namespace tilesieve::gemm::sm90 {

// Where a block's part of a tile comes from, at any step.
struct Source {
  const hw::TensorMap* map;
  int row;
  int batch;

  static TS_DEVICE Source of(const Matrix& matrix, const BoxMaps& maps, const Box& box, int batch) {
    return {box.is_short ? &maps.last : &maps.whole, box.row, matrix.batch_stride == 0 ? 0 : batch};
  }

  [[nodiscard]] TS_DEVICE hw::Coordinates<3> at(int step) const {
    return {step * kStepDepth, row, batch};
  }
};

// A block's part of a tile's channels. If gated and alone in its cluster, it has two boxes.
template <class Config>
class ChannelSources {
 public:
  TS_DEVICE ChannelSources(const Params& params, const Work& work, const Place& place)
      : first_row_(place.m * params.channel_boxes.pitch) {
    const Problem& problem = params.problem;
    const Boxes& boxes = params.channel_boxes;
    const bool gated = Config::kCanGate && problem.gated;
    const int parts = Config::kWide ? params.schedule.cluster_m : 1;
    const Box box = boxes.from(work.channel + (gated ? 0 : first_row_));
    up_ = Source::of(problem.up.matrix, params.channels[1], box, work.batch);
    first_ = gated && place.m > 0
                 ? up_
                 : Source::of(problem.b.matrix, params.channels[0], box, work.batch);
    has_both_ = gated && parts == 1;
    bytes_ = kStepDepth * (gated ? 2 * box.rows : boxes.rows_from(work.channel, parts));
  }

  // Of a step, from the whole cluster.
  [[nodiscard]] TS_DEVICE int bytes() const { return bytes_; }

  // Calls visit(row in the tile, source).
  template <class Visit>
  TS_DEVICE void for_each(Visit visit) const {
    visit(first_row_, first_);
    if (has_both_) visit(Config::kChannels / 2, up_);
  }

 private:
  int first_row_;
  Source first_{};
  Source up_{};
  bool has_both_ = false;
  int bytes_ = 0;
};

// All that the loader needs of a work, found before its loop and before the previous kernel ends.
template <class Config>
struct Sources {
  TS_DEVICE Sources(const Params& params, const Work& work, const Place& place)
      : work(work),
        channels(params, work, place),
        token_row(place.n * params.token_boxes.pitch),
        tokens(Source::of(params.problem.a.matrix, params.tokens,
                          params.token_boxes.from(work.token + token_row), work.batch)),
        bytes(channels.bytes() +
              kStepDepth * params.token_boxes.rows_from(
                               work.token, Config::kWide ? params.schedule.cluster_n : 1)) {}

  Work work;
  ChannelSources<Config> channels;
  int token_row;  // where this block's part begins in the tile
  Source tokens;
  int bytes;  // of a stage
};

TS_DEVICE void prefetch_tensor_maps(const Params& params) {
  if (params.token_boxes.rows > 0) params.tokens.prefetch(params.token_boxes);
  params.channels[0].prefetch(params.channel_boxes);
  if (params.problem.gated) params.channels[1].prefetch(params.channel_boxes);
}

// For the rows that no box brings. By the whole block, before any load.
template <class Config>
TS_DEVICE void disregard_missing_rows(const Params& params,
                                      Operands<Config> (&stages)[Config::kStages]) {
  const bool is_ragged = params.problem.m % params.order.tile_tokens != 0 ||
                         params.problem.n % params.order.tile_width != 0;
  if (is_ragged) hw::disregard(stages, Config::kThreads);
}

}  // namespace tilesieve::gemm::sm90
