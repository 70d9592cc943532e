// The kernel for few tokens, where reading the weights is the limit.
//
// The weights take wgmma's 64-row side, so a tile can be as thin as 16 tokens. A cluster has one
// tile, and its blocks split K until every SM streams. They then add their sums in the order of
// their ranks, straight from each other's shared memory: no workspace, no atomics.
//
// Of the thin tiles, two blocks fit on an SM. So the next product starts while this one ends, and
// asks L2 for its first weights in the time that memory would otherwise stand idle.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/load_factors.cuh"
#include "gemm/sm90/load_operands.cuh"
#include "gemm/sm90/multiply.cuh"
#include "gemm/sm90/store_quad.cuh"

namespace tilesieve::gemm::sm90 {

template <Variant kVariant>
struct NarrowKernel {
  using Config = sm90::Config<kVariant>;
  using Params = sm90::Params;
  using Sums = typename Multiplier<Config>::Sums;
  static constexpr const char* kName = "fp8 product, narrow";
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kBlocksPerMultiprocessor = kVariant.blocks_per_sm;
  static constexpr int kMathBarrier = 1;

  struct SharedMemory {
    Operands<Config> stages[Config::kStages];  // in the end, the block's sums
    Supplies<Config> supplies;
  };

  static_assert(kVariant.blocks_per_sm * (sizeof(SharedMemory) + 1024) <=
                hw::kMaxSharedBytes + 1024);

  static TS_DEVICE void run(const Params& params, SharedMemory& memory) {
    SharedMemory& shared = hw::with_address_in_register(memory);
    const Work work = own_work(params);
    const int warp = hw::warp_index();
    if (hw::thread_index() == 0) shared.supplies.init(1);
    hw::sync_block();

    if (warp < Config::kMathWarps) {
      hw::name_role("math");
      Sums sums;
      Multiplier<Config>(shared.stages, shared.supplies, warp, 1U << hw::cluster_rank())
          .multiply(sums, params.problem, work.steps);
      hw::stamp(hw::Stage::kStore);
      hw::named_barrier_sync(kMathBarrier, Config::kMathThreads);  // no warp reads a stage now
      stage_sums(shared, sums, warp);
    } else if (warp > Config::kMathWarps) {
      hw::name_role("factor loader");
      hw::wait_for_previous_kernel();
      FactorLoader<Config>(params, shared.supplies).load(work);
    } else if (hw::elect_one()) {
      hw::name_role("operand loader");
      OperandLoader<Config> loader(params, shared.stages, shared.supplies, Place{});
      if (work.token == 0) loader.prefetch_channels(work);
      hw::wait_for_previous_kernel();
      loader.load(work);
      hw::let_next_kernel_start();
    }

    // Survives "skip sync_warp": it only gathers the lanes that the loader left behind.
    hw::sync_warp();
    hw::sync_cluster();  // every block's sums and factors are staged
    store_output(params, shared, work);
    if (params.schedule.splits > 1) hw::sync_cluster();  // and no block reads them any more
  }

  static TS_DEVICE Work own_work(const Params& params) {
    const unsigned splits = params.schedule.splits;
    const unsigned tile = hw::block_index() / splits;
    const unsigned column = tile / params.tiles_m;
    const unsigned width = params.problem.gated ? Config::kChannels / 2 : Config::kChannels;
    const unsigned rank = hw::cluster_rank();
    const unsigned first_step = params.steps * rank / splits;
    return {static_cast<int>(column / params.tiles_n),
            static_cast<int>(tile % params.tiles_m * Config::kTokens),
            static_cast<int>(column % params.tiles_n * width), static_cast<int>(first_step),
            static_cast<int>(params.steps * (rank + 1) / splits - first_step)};
  }

  // Sums are staged as [token][channel]. The padding spreads an accumulator over all banks.
  static TS_DEVICE hw::SharedAddress staged_sum(const SharedMemory& shared, int token,
                                                int channel) {
    constexpr int kPitch = Config::kChannels + 4;
    static_assert(Config::kTokens * kPitch * sizeof(float) <= sizeof(shared.stages));
    return hw::address_of(shared.stages) + (token * kPitch + channel) * 4;
  }

  static TS_DEVICE void stage_sums(const SharedMemory& shared, const Sums& sums, int warp) {
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int i = 0; i < Sums::kSize; ++i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int channel = warp * 16 + lane / 4 + i / 2 % 2 * 8;
      hw::store_shared(staged_sum(shared, token, channel), sums[i]);
    }
  }

  // The cluster's sum for four channels, scaled and biased.
  static TS_DEVICE Quad total(const SharedMemory& shared, int splits, int token, int channel) {
    constexpr int kAtOnce = 4;
    Quad y{};
    TS_NO_UNROLL
    for (int first = 0; first < splits; first += kAtOnce) {
      hw::Array<Quad, kAtOnce> parts{};
      TS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= splits) continue;
        parts[i] = hw::load_shared_at(first + i, staged_sum(shared, token, channel));
      }
      TS_UNROLL
      for (int i = 0; i < kAtOnce * 4; ++i) y[i % 4] += parts[i / 4][i % 4];
    }
    const TileFactors<Config>& factors = shared.supplies.factors;
    const float token_scale = factors.token_scales.template load<1>(token)[0];
    const Quad scales = factors.channel_scales.template load<4>(channel);
    const Quad biases = factors.biases.template load<4>(channel);
    // Rounded just as in the wide kernel, which `batch_invariant` relies on.
    TS_UNROLL
    for (int i = 0; i < 4; ++i) y[i] = hw::fma(y[i] * token_scale, scales[i], biases[i]);
    return y;
  }

  // All threads of the cluster share the tile's quads.
  static TS_DEVICE void store_output(const Params& params, const SharedMemory& shared,
                                     const Work& work) {
    constexpr int kHalf = Config::kChannels / 2;
    const Problem& problem = params.problem;
    const int splits = params.schedule.splits;
    const int lane = hw::lane_index();
    const int quads = min_of(Config::kTokens, problem.m - work.token) *
                      ((problem.gated ? kHalf : Config::kChannels) / 4);
    const float inverse_out_scale =
        shared.supplies.factors.inverse_out_scale.template load<1>(0)[0];
    TS_NO_UNROLL
    for (int quad =
             (hw::thread_index() - lane) * splits + hw::cluster_rank() * hw::kWarpSize + lane;
         quad < quads; quad += kThreads * splits) {
      const int token = problem.gated ? 4 * quad / kHalf : 4 * quad / Config::kChannels;
      const int channel = problem.gated ? 4 * quad % kHalf : 4 * quad % Config::kChannels;
      Quad y = total(shared, splits, token, channel);
      activate(y, problem.activation, params.smooth_gate);
      if (problem.gated) {
        const Quad up = total(shared, splits, token, kHalf + channel);
        TS_UNROLL
        for (int i = 0; i < 4; ++i) y[i] *= up[i];
      }
      store_quad(params, work.batch, work.token + token, work.channel + channel, y,
                 inverse_out_scale);
    }
  }
};

}  // namespace tilesieve::gemm::sm90
