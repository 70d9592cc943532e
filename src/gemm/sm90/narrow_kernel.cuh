// The kernel for few tokens, where reading the weights is the limit.
//
// The weights take wgmma's 64-row side, so a tile can be as thin as 16 tokens. A cluster has one
// tile, and its blocks split K until every SM streams. They then add their sums in the order of
// their ranks, straight from each other's shared memory: no workspace, no atomics.
//
// Of the thin tiles, two or three blocks fit on an SM. So the next product starts while this one
// ends, and fetches its first weights in the time that memory would otherwise stand idle.
#pragma once

#include "gemm/common/staged_tile.cuh"
#include "gemm/sm90/block.cuh"
#include "gemm/sm90/load_factors.cuh"
#include "gemm/sm90/load_operands.cuh"
#include "gemm/sm90/multiply.cuh"
#include "gemm/sm90/quantize_tokens.cuh"
#include "gemm/sm90/warm_up.cuh"

namespace tilesieve::gemm::sm90 {

template <Variant kVariant>
struct NarrowKernel {
  using Config = sm90::Config<kVariant>;
  using Params = sm90::Params;
  using Sums = typename Multiplier<Config>::Sums;
  using Staged = StagedTile<Config::kTokens, Config::kChannels>;
  static constexpr const char* kName = "fp8 product, narrow";
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kBlocksPerMultiprocessor = kVariant.blocks_per_sm;
  static constexpr int kMathBarrier = 1;
  // The tokens that a thread stores at once: all of its share when two blocks split K.
  static constexpr int kRows = ceil_div(Config::kTokens * Config::kChannels / 4, 2 * kThreads);

  struct SharedMemory {
    Operands<Config> stages[Config::kStages];  // in the end, the block's sums
    Supplies<Config> supplies;
    WarmUp<Config> warm_up;
    TokenQuantizer<Config> quantizer;
  };

  static_assert(kVariant.blocks_per_sm * (sizeof(SharedMemory) + 1024) <=
                hw::kMaxSharedBytes + 1024);
  static_assert(Staged::kBytes <= WarmUp<Config>::kFirstBorrowed * sizeof(Operands<Config>));

  static TS_DEVICE void run(const Params& params, SharedMemory& memory) {
    SharedMemory& shared = hw::with_address_in_register(memory);
    const int warp = hw::warp_index();
    const int scanned_parts = TokenQuantizer<Config>::parts_of(params);
    if (hw::thread_index() == 0) prefetch_tensor_maps(params);
    if (hw::thread_index() == hw::kWarpSize) {
      shared.warm_up.init();
      shared.quantizer.init(scanned_parts);
      shared.supplies.init(1);
    }
    if (params.problem.grouped) hw::wait_for_previous_kernel();
    const Work work = own_work(params);
    if (work.is_empty()) return;
    disregard_missing_rows(params, shared.stages);
    if (scanned_parts > 1) {
      hw::sync_cluster();
    } else {
      hw::sync_block();
    }

    if (warp < Config::kMathWarps) {
      hw::name_role("math");
      if (hw::elect_one()) {
        if (warp == 0) {
          shared.warm_up.run(params, work, shared.stages);
        } else if constexpr (!kVariant.quantizes) {
          load_first_tokens(params, shared, work, warp - 1);
        }
      }
      // Survives "skip sync_warp": it only gathers the lanes again.
      hw::sync_warp();
      if constexpr (kVariant.quantizes) shared.quantizer.find_largest(params, work, warp);
      Sums sums;
      Multiplier<Config>(shared.stages, shared.supplies, warp, 1U << hw::cluster_rank())
          .multiply(sums, params.problem, work.steps);
      hw::stamp(hw::Stage::kStore);
      hw::named_barrier_sync(kMathBarrier, Config::kMathThreads);  // no warp reads a stage now
      Staged(shared.stages).stage(sums, 0, warp * 16);
    } else if (warp >= Config::kMathWarps + Config::kOperandWarps) {
      load_factors(params, shared, work, warp - Config::kMathWarps - Config::kOperandWarps);
    } else {
      load_operands(params, shared, work, Config::turn_of(warp));
    }

    // Survives "skip sync_warp": it only gathers the lanes that the loader left behind.
    hw::sync_warp();
    hw::sync_cluster();  // every block's sums and factors are staged
    store_output(params, shared);
    if (warp < Config::kMathWarps) hw::stamp(hw::Stage::kEnd);
    if (params.schedule.splits > 1) hw::sync_cluster();  // and no block reads them any more
  }

  static TS_DEVICE void load_factors(const Params& params, SharedMemory& shared, const Work& work,
                                     int turn) {
    hw::name_role("factor loader");
    Supplies<Config>& supplies = shared.supplies;
    if constexpr (kVariant.quantizes) {
      shared.quantizer.fill_ring(params, work, shared.stages, supplies.operand_ring, turn);
    }
    FactorLoader<Config>(params, supplies).load(work);
    if constexpr (kVariant.quantizes) {
      // Over the ones that the same threads have just written.
      if (turn == 0) shared.quantizer.store_scales(params, supplies.factors.token_scales);
    }
  }

  // The first lap's, by math warps that have nothing to do yet. The loaders can then start on the
  // weights before the tokens exist, and have half the copies to issue.
  static TS_DEVICE void load_first_tokens(const Params& params, SharedMemory& shared,
                                          const Work& work, int turn) {
    const Source tokens = Sources<Config>(params, work, Place{}).tokens;
    const int stages = min_of(work.steps, Config::kStages);
    hw::wait_for_previous_kernel();
    shared.warm_up.stop();
    TS_NO_UNROLL
    for (int stage = turn; stage < stages; stage += Config::kMathWarps - 1) {
      hw::tma_load(shared.stages[stage].tokens.panel(0), *tokens.map,
                   tokens.at(work.first_step + stage), shared.supplies.operand_ring.filled[stage],
                   hw::Eviction::kNormal);
    }
    const AllClear& all_clear = params.problem.all_clear;
    if (all_clear.word != nullptr && hw::block_index() + turn == 0) hw::set_word(all_clear.word, 0);
  }

  static TS_DEVICE void load_operands(const Params& params, SharedMemory& shared, const Work& work,
                                      int turn) {
    constexpr int kFirstBorrowed = WarmUp<Config>::kFirstBorrowed;
    hw::name_role("operand loader");
    OperandLoader<Config> loader(params, shared.stages, shared.supplies, Place{}, turn);
    const Sources<Config> sources(params, work, Place{});
    const bool is_clear = !kVariant.quantizes && shared.warm_up.await(params.problem.all_clear);
    if (!hw::elect_one()) return;
    loader.prefetch_channels(sources, 0, params.prefetch_steps);
    // The second lap's tokens need no wait: a stage is free only after the first lap's have landed.
    if (!is_clear) hw::wait_for_previous_kernel();
    shared.warm_up.stop();
    loader.load(sources, [&](int step) {
      const int done = step - work.first_step;
      if (done >= kFirstBorrowed && done < Config::kStages) shared.warm_up.wait(done);
      // The ring is full, and memory would have nothing to do until its first stage is free.
      if (done >= Config::kStages && done < Config::kStages + Config::kOperandWarps) {
        loader.prefetch_channels(sources, Config::kStages, Config::kStages + params.ahead_steps);
      }
      if (done + params.lead_steps >= work.steps) hw::let_next_kernel_start();
    });
    hw::let_next_kernel_start();
    if (turn > 0) return;
    // Shared memory must outlive the loads into stages that so short a sum has not needed.
    TS_NO_UNROLL
    for (int stage = max_of(work.steps, kFirstBorrowed); stage < Config::kStages; ++stage) {
      shared.warm_up.wait(stage);
    }
  }

  static TS_DEVICE Work own_work(const Params& params) {
    const FastDivisor& splits = params.order.by_cluster_blocks;
    return params.order.tile(hw::block_index() / splits).part(hw::cluster_rank(), splits);
  }

  // The cluster's sums, added in the order of the ranks.
  static TS_DEVICE Quads<kRows> total(const Staged& staged, int splits, Rows tokens, int channel) {
    constexpr int kRanksAtOnce = kRows > 2 ? 2 : 4;
    Quads<kRows> y{};
    TS_NO_UNROLL
    for (int first = 0; first < splits; first += kRanksAtOnce) {
      hw::Array<Quad, kRanksAtOnce * kRows> parts{};
      TS_UNROLL
      for (int i = 0; i < kRanksAtOnce * kRows; ++i) {
        const int rank = first + i / kRows;
        if (rank >= splits || !tokens.has(i % kRows)) continue;
        parts[i] = hw::load_shared_at(rank, staged.at(tokens[i % kRows], channel));
      }
      TS_UNROLL
      for (int i = 0; i < kRanksAtOnce * kRows * 4; ++i) y[i % (4 * kRows)] += parts[i / 4][i % 4];
    }
    return y;
  }

  // The warps of all the cluster's blocks take turns along the tile.
  static TS_DEVICE void store_output(const Params& params, const SharedMemory& shared) {
    // Read back, so that it holds no registers during the main loop.
    const auto work = hw::load_shared<Work>(hw::address_of(shared.supplies.factors.work));
    const int splits = params.schedule.splits;
    const int lane = hw::lane_index();
    const int thread =
        (hw::thread_index() - lane) * splits + hw::cluster_rank() * hw::kWarpSize + lane;
    const Staged staged(shared.stages);
    const auto sum = [&](Rows tokens, int channel) {
      return total(staged, splits, tokens, channel);
    };
    const auto& factors = shared.supplies.factors;
    if (params.is_plain) {
      Staged::template store_plain<kRows>(params, factors, work, thread, kThreads * splits, sum);
    } else {
      Staged::template store<kRows>(params, factors, work, thread, kThreads * splits, sum);
    }
  }
};

}  // namespace tilesieve::gemm::sm90
