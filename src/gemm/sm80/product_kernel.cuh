// The product on mma.sync. A block has one tile. All its warps copy and multiply in step, with one
// barrier a step, while cp.async keeps all stages but one in flight.
#pragma once

#include "gemm/common/staged_tile.cuh"
#include "gemm/sm80/load.cuh"
#include "gemm/sm80/warp_sums.cuh"

namespace tilesieve::gemm::sm80 {

template <Variant kVariant>
struct ProductKernel {
  using Config = sm80::Config<kVariant>;
  using Params = ProductParams;
  using Staged = StagedTile<Config::kTokens, Config::kChannels>;
  static constexpr const char* kName = "fp8 product, mma";
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kBlocksPerMultiprocessor = kVariant.blocks_per_sm;
  static constexpr int kStages = Config::kStages;

  struct SharedMemory {
    Operands<Config> stages[kStages];  // in the end, the sums
    typename Staged::Factors factors;
    StepScales<Config> step_scales[2];
  };

  // Each block costs an SM one more kilobyte.
  static_assert(kVariant.blocks_per_sm * (sizeof(SharedMemory) + 1024) <=
                hw::kPortableSharedBytes + 1024);

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const Work work = params.order.tile(hw::block_index());
    if (work.is_empty()) return;
    WarpSums<Config> sums(hw::warp_index());
    multiply(params.problem, work, shared, sums);

    const Staged staged(shared.stages);
    hw::sync_block();  // no warp reads a stage now
    sums.stage(staged);
    hw::sync_block();
    store(params, work, shared, staged);
  }

  static TS_DEVICE void multiply(const Problem& problem, const Work& work, SharedMemory& shared,
                                 WarpSums<Config>& sums) {
    const OperandLoader<Config> operands(problem, work);
    TS_NO_UNROLL
    for (int step = 0; step < kStages - 1; ++step) operands.start(shared.stages[step], step);
    ScaleLoader<Config> scale(problem, work);
    scale.fetch(0);
    shared.factors.fill(problem, work, hw::thread_index(), kThreads);

    int vacant = kStages - 1;
    TS_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      const StepScales<Config>& scales = shared.step_scales[step % 2];
      scale.store(scales);
      hw::wait_copies<kStages - 2>();
      hw::sync_block();  // this step has landed, and all have finished the last
      operands.start(shared.stages[vacant], step + kStages - 1);
      if (step + 1 < work.steps) scale.fetch(step + 1);
      vacant = vacant == kStages - 1 ? 0 : vacant + 1;
      with_formats<kVariant>(problem, [&]<class A, class B>(A, B) {
        sums.template add_step<A, B>(shared.stages[vacant], scales);
      });
    }
  }

  static TS_DEVICE void store(const Params& params, const Work& work, const SharedMemory& shared,
                              const Staged& staged) {
    constexpr int kRows = min_of(Config::kTokens * Config::kChannels / 4 / kThreads, 4);
    const auto total = [&](Rows tokens, int channel) {
      Quads<kRows> y{};
      TS_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (!tokens.has(row)) continue;
        const auto quad = hw::load_shared<Quad>(staged.at(tokens[row], channel));
        TS_UNROLL
        for (int i = 0; i < 4; ++i) y[4 * row + i] = quad[i];
      }
      return y;
    };
    Staged::template store<kRows>(params, shared.factors, work, hw::thread_index(), kThreads,
                                  total);
  }
};

}  // namespace tilesieve::gemm::sm80
