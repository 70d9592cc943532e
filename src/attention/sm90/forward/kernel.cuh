// The forward kernel: one persistent block on each SM, split into roles. docs/internals/kernels.md
// explains it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/split_kv.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/forward/math.cuh"
#include "attention/sm90/forward/support.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
struct ForwardKernel {
  using Params = ForwardParams;
  using SharedMemory = typename F::SharedMemory;
  static constexpr int kThreads = (1 + F::kMathGroups) * hw::kWarpgroupSize;
  static constexpr int kBlocksPerMultiprocessor = F::kBlocks;
  static_assert(F::kBlocks * (sizeof(SharedMemory) + 1024) <= hw::kMaxSharedBytes + 1024);
  static constexpr const char* kName = "attention_forward";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::let_next_kernel_start();
    F::ScoreProduct::fill(shared.score_memory);
    F::OutputProduct::fill(shared.output);
    start_block(params.maps, shared);
    const int warp = hw::warp_index();
    if (warp < hw::kWarpsPerWarpgroup) {
      hw::shrink_registers<F::kSupportRegisters>();
      if (warp < F::kMaskWarps) {
        hw::name_role("mask");
        make_tile_bits<F>(params, shared, hw::thread_index());
      } else if (warp == F::kMaskWarps) {
        hw::name_role("scheduler");
        schedule_row_blocks<F>(params, shared);
      } else if (hw::elect_one()) {
        hw::name_role("loader");
        load_row_block_operands<F>(params, shared);
      }
    } else {
      hw::grow_registers<F::kMathRegisters>();
      hw::name_role("math");
      // The mask changes nothing, but tells the compiler that the index is not negative.
      ForwardMath<F>(params, shared, (warp - hw::kWarpsPerWarpgroup) & 15).run();
    }
  }
};

// Only the 8-bit products read `quantized`.
template <class F>
void launch_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                    Stream stream, const eight_bit::Quantized& quantized = {}) {
  const Extents& size = problem.size;
  using Element = typename F::Element;
  const ForwardSchedule schedule(problem, plan);
  const mask::HeadPacking& packing = plan.tiling.packing;
  const bool folds = plan.tiling.segment_tiles > 0;
  const int blocks = std::min({schedule.most_tickets(), F::kBlocks * hw::multiprocessor_count(),
                               folds ? kNominalBlocks : INT32_MAX});
  // Such items are all as long as each other, and their keys are known without reading a plan.
  const bool decodes =
      size.q_len <= kFewQueries && !plan.has_mask() && problem.precision == Precision::kNative;
  const bool reads_once = plan.blocks_for(size.q_len) == 1 && packing.heads() == size.group_size();
  const bool has_counter = schedule.splits() > 1 || folds || may_draw_tickets(problem, plan.tiling);
  const bool takes_tickets =
      has_counter && blocks < schedule.usual_tickets() * (plan.has_intervals() ? 2 : 1) && !decodes;
  // Modifiers are read as constants, which the kernel before might still be writing.
  const bool starts_early = decodes && !problem.is_modified();
  const ScoreScale scale = ScoreScale::forward(problem);
  const ForwardParams params{
      .maps = {map_q<typename F::QueryTile>(problem, packing.shift,
                                            packing.spread == 1 ? F::kRows : kWarpRows),
               F::ScoreProduct::map_keys(problem, quantized),
               F::OutputProduct::map_values(problem, quantized)},
      .out_map = RowMap::of<SentPanel<Element>>(problem.out, size.batch, size.q_len, size.heads,
                                                size.value_dim, packing.shift),
      .plan = plan,
      .schedule = schedule,
      .results = RowResults::of(problem, plan.tiling, schedule.splits(), workspace),
      .scale = scale,
      .starts_early = starts_early,
      .must_ascend = problem.batch_invariant,
      .eviction = reads_once ? hw::Eviction::kFirst : hw::Eviction::kNormal,
      .tickets = takes_tickets ? static_cast<int*>(workspace) : nullptr,
      .quantized = quantized,
      .modifier = {problem, scale},
      .row_maxima = problem.row_maxima,
      .running_sums =
          folds ? reinterpret_cast<Quad*>(static_cast<std::byte*>(workspace) + kTicketBytes)
                : nullptr,
  };
  if (takes_tickets) hw::zero_async(workspace, sizeof(int), stream);
  hw::launch<ForwardKernel<F>>(blocks, params, stream, {.starts_early = starts_early});
  launch_merge<Element, /*kStartsEarly=*/true>(params.results, problem.out, plan.has_mask(),
                                               stream);
  if constexpr (F::kModifies) launch_max_logit(problem, stream);
}

}  // namespace tilesieve::attn::sm90
