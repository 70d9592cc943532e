// The kernel for many tokens, where the tensor cores are the limit.
//
// Blocks are persistent. The blocks of a cluster take neighbouring tiles and multicast the operands
// that they share. The loading warps run ahead into the next tile while the math warps store this
// one, and TMA finishes those stores during the next main loop.
//
// Where there are tiles for only half the SMs, a cluster has one tile, and its two blocks split K.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/load_factors.cuh"
#include "gemm/sm90/load_operands.cuh"
#include "gemm/sm90/multiply.cuh"
#include "gemm/sm90/split_sums.cuh"
#include "gemm/sm90/wide_epilogue.cuh"

namespace tilesieve::gemm::sm90 {

// A block's tiles.
template <class Config>
class TileWalk {
 public:
  TS_DEVICE explicit TileWalk(const Params& params)
      : params_(params),
        index_(hw::block_index() / params.order.by_cluster_blocks),
        stride_(hw::block_count() / params.order.by_cluster_blocks),
        end_(params.order.tiles()) {}

  [[nodiscard]] TS_DEVICE bool done() const { return index_ >= end_; }

  TS_DEVICE void advance() { index_ += stride_; }

  [[nodiscard]] TS_DEVICE Work work(const Place& place) const {
    Work work = params_.order.tile(index_);
    work.token += place.m * Config::kTokens;
    work.channel += place.n * params_.width;
    return own_part(work);
  }

  [[nodiscard]] TS_DEVICE int steps() const {
    return own_part({.steps = params_.order.steps}).steps;
  }

 private:
  [[nodiscard]] TS_DEVICE Work own_part(const Work& work) const {
    if (params_.schedule.splits == 1) return work;
    return work.part(hw::cluster_rank(), params_.order.by_cluster_blocks);
  }

  const Params& params_;
  int index_;
  int stride_;
  int end_;
};

template <Variant kVariant>
struct WideKernel {
  using Config = sm90::Config<kVariant>;
  using Params = sm90::Params;
  static constexpr const char* kName = "fp8 product, wide";
  static constexpr int kThreads = Config::kThreads;

  // The output is staged in whatever room the stages leave.
  static constexpr int kSpareBytes = hw::kMaxSharedBytes -
                                     Config::kStages * sizeof(Operands<Config>) -
                                     sizeof(Supplies<Config>) - sizeof(SplitSums<Config>);
  static constexpr int kBuffers =
      min_of<int>(kSpareBytes / (Config::kMathWarps * StagedPanel::kBytes),
                  ceil_div(Config::kChannels, kPanelColumns));
  static_assert(kBuffers >= 1);

  // Only tiles whose sums outgrow an even share of the registers take those of the loading warps.
  static constexpr bool kMovesRegisters =
      Config::kChannels > (kVariant.summation == Summation::kFast ? 160
                           : Config::kPairsSteps                  ? 64
                                                                  : 112);
  // The factor warps' scales need more than 40, which only the widest tile cannot spare.
  static constexpr int kLoadingRegisters = Config::kScaled && Config::kChannels < 256 ? 56 : 40;
  static constexpr int kMathRegisters = (3 * 168 - kLoadingRegisters) / 2;
  static_assert(Config::kTokens == 128 && kVariant.blocks_per_sm == 1);

  struct SharedMemory {
    Operands<Config> stages[Config::kStages];
    StagedPanel staging[Config::kMathWarps][kBuffers];
    Supplies<Config> supplies;
    SplitSums<Config> split_sums;
  };

  static TS_DEVICE void run(const Params& params, SharedMemory& memory) {
    SharedMemory& shared = hw::with_address_in_register(memory);
    const Place place = Place::in_cluster(params.schedule);
    const unsigned sharers = place.same_tokens | place.same_channels;
    const int warp = hw::warp_index();
    if (params.problem.grouped) hw::wait_for_previous_kernel();
    disregard_missing_rows(params, shared.stages);
    // Each role gets ready before it joins the cluster's barrier: a block that starts late is the
    // last to end.
    if (warp < Config::kMathWarps) {
      if (hw::thread_index() == 0) shared.supplies.init(hw::count_bits(sharers));
      if (hw::thread_index() == hw::kWarpSize) prefetch_tensor_maps(params);
      if (hw::thread_index() == 2 * hw::kWarpSize) shared.split_sums.init();
      // Survives "skip sync_warp": it only gathers the lanes again.
      hw::sync_warp();
      if constexpr (kMovesRegisters) hw::grow_registers<kMathRegisters>();
      compute(params, shared, warp, sharers);
    } else {
      if constexpr (kMovesRegisters) hw::shrink_registers<kLoadingRegisters>();
      if (warp >= Config::kMathWarps + Config::kOperandWarps) {
        load_factors(params, shared, place);
      } else {
        load_operands(params, shared, place, Config::turn_of(warp));
      }
    }
  }

  static TS_DEVICE void load_operands(const Params& params, SharedMemory& shared,
                                      const Place& place, int turn) {
    hw::name_role("operand loader");
    OperandLoader<Config> loader(params, shared.stages, shared.supplies, place, turn);
    TileWalk<Config> tiles(params);
    Sources<Config> sources(params, tiles.work(place), place);
    hw::sync_cluster();
    if (!hw::elect_one()) return;
    loader.prefetch_channels(sources, 0, params.prefetch_steps);
    hw::wait_for_previous_kernel();
    while (!tiles.done()) {
      loader.load(sources, [](int /*step*/) {});
      tiles.advance();
      if (!tiles.done()) sources = Sources<Config>(params, tiles.work(place), place);
    }
    hw::let_next_kernel_start();
    loader.drain();
  }

  static TS_DEVICE void load_factors(const Params& params, SharedMemory& shared,
                                     const Place& place) {
    hw::name_role("factor loader");
    hw::sync_cluster();
    FactorLoader<Config> loader(params, shared.supplies);
    for (TileWalk<Config> tiles(params); !tiles.done(); tiles.advance())
      loader.load(tiles.work(place));
  }

  static TS_DEVICE void compute(const Params& params, SharedMemory& shared, int warp,
                                unsigned sharers) {
    hw::name_role("math");
    Multiplier<Config> multiplier(shared.stages, shared.supplies, warp, sharers);
    WideEpilogue<Config, kBuffers> epilogue(params, shared.supplies.factors, shared.staging[warp],
                                            warp);
    hw::sync_cluster();
    if (params.stores_panels && hw::thread_index() == 0) hw::prefetch_tensor_map(params.out_panels);
    for (TileWalk<Config> tiles(params); !tiles.done(); tiles.advance()) {
      typename Multiplier<Config>::Sums sums;
      multiplier.multiply(sums, params.problem, tiles.steps());
      if (params.schedule.splits > 1 && !shared.split_sums.merge(sums, shared.stages, warp)) break;
      epilogue.store(sums);
    }
    epilogue.finish();
    hw::stamp(hw::Stage::kEnd);
  }
};

}  // namespace tilesieve::gemm::sm90
