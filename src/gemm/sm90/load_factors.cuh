// The role of the three warps that bring scales and biases into shared memory. They absorb every
// dtype, stride and broadcast, so the math warps see plain floats. Rows past the end of a matrix
// repeat its last one.
#pragma once

#include <cstdint>

#include "gemm/numbers.cuh"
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
    load_tile_factors(work);
    factor_ring_.publish_as_warp();
  }

 private:
  struct Channel {
    const Factors& factors;
    int row;
  };

  [[nodiscard]] TS_DEVICE Channel channel_at(const Work& work, int row_in_tile) const {
    constexpr int kHalf = Config::kChannels / 2;
    const bool is_up = problem_.gated && row_in_tile >= kHalf;
    return {(is_up ? problem_.up : problem_.b).factors,
            min_of(work.channel + row_in_tile - (is_up ? kHalf : 0), problem_.n - 1)};
  }

  [[nodiscard]] TS_DEVICE int token_at(const Work& work, int row_in_tile) const {
    return min_of(work.token + row_in_tile, problem_.m - 1);
  }

  // Eight neighbouring threads take the eight steps of a row.
  TS_DEVICE void load_step_scales(const Work& work, int done, int stage) {
    constexpr int kRowsAtOnce = Config::kFactorThreads / Config::kBatchSteps;
    constexpr int kRounds = ceil_div(Config::kTokens, kRowsAtOnce);
    static_assert(Config::kStrips <= kRowsAtOnce);
    const int row = thread_ / Config::kBatchSteps;
    const int slot = thread_ % Config::kBatchSteps;
    const int step = work.first_step + min_of(done + slot, work.steps - 1);

    const Channel channel = channel_at(work, row % Config::kStrips * Config::kStripChannels);
    const Numbers& of_strips = channel.factors.step_scale;
    const Numbers& of_tokens = problem_.a.factors.step_scale;
    const std::uint32_t strip =
        fetch_bits(of_strips, of_strips.index(work.batch, channel.row, step));
    hw::Array<std::uint32_t, kRounds> tokens;
    TS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int token = token_at(work, round * kRowsAtOnce + row);
      tokens[round] = fetch_bits(of_tokens, of_tokens.index(work.batch, token, step));
    }

    auto& scales = supplies_.step_scales;
    TS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int token = round * kRowsAtOnce + row;
      if (token >= Config::kTokens) continue;
      hw::store_shared(scales.tokens[stage][slot].at(token), decode(of_tokens, tokens[round]));
    }
    if (row < Config::kStrips) {
      hw::store_shared(scales.strips[stage].at(scales.strip_index(row, slot)),
                       decode(of_strips, strip));
    }
  }

  TS_DEVICE void load_tile_factors(const Work& work) {
    TileFactors<Config>& staged = supplies_.factors;
    const Numbers& token_scale = problem_.a.factors.row_scale;
    TS_NO_UNROLL
    for (int row = thread_; row < max_of(Config::kTokens, Config::kChannels);
         row += Config::kFactorThreads) {
      const Channel channel = channel_at(work, row % Config::kChannels);
      const Numbers& scale = channel.factors.row_scale;
      const Numbers& bias = channel.factors.bias;
      const auto token_bits =
          fetch_bits(token_scale, token_scale.index(work.batch, token_at(work, row)));
      const auto scale_bits = fetch_bits(scale, scale.index(work.batch, channel.row));
      const auto bias_bits = fetch_bits(bias, bias.index(work.batch, channel.row));
      if (row < Config::kTokens) {
        hw::store_shared(staged.token_scales.at(row), decode(token_scale, token_bits));
      }
      if (row < Config::kChannels) {
        hw::store_shared(staged.channel_scales.at(row), decode(scale, scale_bits));
        hw::store_shared(staged.biases.at(row), decode(bias, bias_bits));
      }
    }
    if (thread_ == Config::kFactorThreads - 1) {
      hw::store_shared(hw::address_of(staged.work), work);
      const float out_scale = load_number(problem_.out_scale, 0);
      hw::store_shared(staged.inverse_out_scale.at(0), hw::reciprocal(out_scale));
    }
  }

  const Problem& problem_;
  Supplies<Config>& supplies_;
  hw::RingWriter<1> factor_ring_;
  hw::RingWriter<StepScales<Config>::kDepth> scale_ring_;
  int thread_;
};

}  // namespace tilesieve::gemm::sm90
