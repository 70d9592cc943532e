// The role of the warps that bring scales and biases into shared memory. They absorb every
// dtype, stride and broadcast, so the math warps see plain floats. Rows past the end of a matrix
// repeat its last one.
#pragma once

#include "gemm/common/numbers.cuh"
#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

template <class Config>
class FactorLoader {
 public:
  TS_DEVICE FactorLoader(const Params& params, Supplies<Config>& supplies)
      : problem_(params.problem),
        supplies_(supplies),
        factor_ring_(supplies.factors.ring),
        scale_ring_(supplies.step_scales.ring),
        thread_(hw::thread_index() - (Config::kThreads - Config::kFactorThreads)) {}

  TS_DEVICE void load(const Work& work) {
    if constexpr (Config::kScaled) {
      TS_NO_UNROLL
      for (int done = 0; done < work.steps; done += Config::kBatchSteps) {
        hw::stamp(hw::Stage::kWaitForReaders);
        const int stage = scale_ring_.acquire();
        hw::stamp(hw::Stage::kLoad);
        load_step_scales(work, done, stage);
        scale_ring_.publish_as_warp();
      }
    }
    hw::stamp(hw::Stage::kWaitForReaders);
    factor_ring_.acquire();
    hw::stamp(hw::Stage::kLoad);
    supplies_.factors.fill(problem_, work, thread_, Config::kFactorThreads);
    if (thread_ == 0) hw::store_shared(hw::address_of(supplies_.factors.work), work);
    factor_ring_.publish_as_warp();
  }

 private:
  // Eight neighbouring threads take the eight steps of a row.
  TS_DEVICE void load_step_scales(const Work& work, int done, int stage) {
    constexpr int kRowsAtOnce = Config::kFactorThreads / Config::kBatchSteps;
    constexpr int kRounds = ceil_div(Config::kTokens, kRowsAtOnce);
    static_assert(Config::kStrips <= kRowsAtOnce);
    const int row = thread_ / Config::kBatchSteps;
    const int slot = thread_ % Config::kBatchSteps;
    const int step = work.first_step + min_of(done + slot, work.steps - 1);

    const Channel channel = channel_at<Config::kChannels>(
        problem_, work, row % Config::kStrips * Config::kStripChannels);
    const Numbers& of_strips = channel.weights.factors.step_scale;
    const Numbers& of_tokens = problem_.a.factors.step_scale;
    const auto strip = load_numbers<1>(of_strips, [&](int /*round*/) {
      return of_strips.index(work.batch, min_of(channel.row, problem_.n - 1), step);
    });
    const auto tokens = load_numbers<kRounds>(of_tokens, [&](int round) {
      const int token = min_of(work.token + row + round * kRowsAtOnce, work.token_end - 1);
      return of_tokens.index(work.batch, token, step);
    });

    auto& scales = supplies_.step_scales;
    TS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int token = round * kRowsAtOnce + row;
      if (token >= Config::kTokens) continue;
      hw::store_shared(scales.tokens[stage][slot].at(token), tokens[round]);
    }
    if (row < Config::kStrips) {
      hw::store_shared(scales.strips[stage].at(scales.strip_index(row, slot)), strip[0]);
    }
  }

  const Problem& problem_;
  Supplies<Config>& supplies_;
  hw::RingWriter<1> factor_ring_;
  hw::RingWriter<StepScales<Config>::kDepth> scale_ring_;
  int thread_;
};

}  // namespace tilesieve::gemm::sm90
