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

  // It waits for the previous kernel itself, as late as it can.
  TS_DEVICE void load(const Work& work) {
    if constexpr (Config::kScaled) {
      load_step_scales(work);
    } else {
      hw::wait_for_previous_kernel();
    }
    hw::stamp(hw::Stage::kWaitForReaders);
    factor_ring_.acquire();
    hw::stamp(hw::Stage::kLoad);
    supplies_.factors.fill(problem_, work, thread_, Config::kFactorThreads);
    if (thread_ == 0) hw::store_shared(hw::address_of(supplies_.factors.work), work);
    factor_ring_.publish_as_warp();
  }

 private:
  // Two neighbouring threads take the eight steps of a token, and eight those of a strip. Every
  // instruction in the loop is taken from a math warp, whose scheduler has none to spare.
  TS_DEVICE void load_step_scales(const Work& work) {
    using Scales = StepScales<Config>;
    constexpr int kTokensAtOnce = Config::kFactorThreads / 2;
    constexpr int kRounds = ceil_div(Config::kTokens, kTokensAtOnce);
    static_assert(kBatchSteps == 8 && Scales::kPaddedStrips * 8 <= Config::kFactorThreads);
    const unsigned thread = thread_;

    const int token = thread / 2;
    const int token_slot = thread % 2 * 4;
    const Numbers& of_tokens = problem_.a.factors.step_scale;
    const int rounds =
        ceil_div(min_of(work.token_end - work.token, Config::kTokens) - token, kTokensAtOnce);
    std::int64_t token_at =
        of_tokens.index(work.batch, work.token + token, work.first_step + token_slot);

    const int strip = thread / kBatchSteps;
    const int strip_slot = thread % kBatchSteps;
    const Channel channel = channel_at<Config::kChannels>(
        problem_, work, strip % Config::kStrips * Config::kStripChannels);
    const Numbers& of_strips = channel.weights.factors.step_scale;
    std::int64_t strip_at = of_strips.index(work.batch, min_of(channel.row, problem_.n - 1),
                                            work.first_step + strip_slot);

    Scales& scales = supplies_.step_scales;
    hw::wait_for_previous_kernel();
    TS_NO_UNROLL
    for (int left = work.steps; left > 0; left -= kBatchSteps) {
      hw::stamp(hw::Stage::kLoad);
      const bool has_strip = strip < Scales::kPaddedStrips && strip_slot < left;
      const std::uint32_t strip_bits = has_strip ? fetch_bits(of_strips, strip_at) : 0;
      const auto quads =
          load_quads<kRounds>(of_tokens, token_at, kTokensAtOnce, rounds, left - token_slot);
      token_at += kBatchSteps * of_tokens.step_stride;
      strip_at += kBatchSteps * of_strips.step_stride;

      hw::stamp(hw::Stage::kWaitForReaders);
      const int first_slot = scale_ring_.acquire() * kBatchSteps;
      TS_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int row = round * kTokensAtOnce + token;
        if (round == kRounds - 1 && row >= Config::kTokens) break;
        TS_UNROLL
        for (int i = 0; i < 4; ++i)
          hw::store_shared(scales.tokens[first_slot + token_slot + i].at(row), quads[round][i]);
      }
      if (has_strip) {
        hw::store_shared(scales.strips.at(Scales::strip_index(strip, first_slot + strip_slot)),
                         decode(of_strips, strip_bits));
      }
      scale_ring_.publish_as_warp();
    }
  }

  const Problem& problem_;
  Supplies<Config>& supplies_;
  hw::RingWriter<1> factor_ring_;
  hw::RingWriter<StepScales<Config>::kDepth> scale_ring_;
  int thread_;
};

}  // namespace tilesieve::gemm::sm90
