// The forward kernel: one persistent block on each SM, split into roles. docs/kernels.md explains
// it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/sm90/forward_layout.cuh"
#include "attention/sm90/forward_math.cuh"
#include "attention/sm90/forward_support.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
struct ForwardKernel {
  using Params = ForwardParams;
  using SharedMemory = typename F::SharedMemory;
  static constexpr int kThreads = (1 + F::kMathGroups) * hw::kWarpgroupSize;
  static constexpr const char* kName = "attention_forward";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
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
      ForwardMath<F>(params, shared, (warp - hw::kWarpsPerWarpgroup) & 15).run();
    }
  }
};

// `workspace` holds the ticket counter.
template <class F>
void launch_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                    Stream stream) {
  // Enough items for the short ones to even out the long ones.
  const int kClosingItems = knob("CLOSING", 1024);
  const std::int64_t heads = std::int64_t{problem.size.batch} * problem.size.heads;
  const int items = checked_item_count(heads * plan.row_block_count());
  const int together = knob("TOGETHER", 1);
  const auto opening_heads =
      std::max<std::int64_t>(heads - ceil_div(kClosingItems, plan.row_block_count()), 0) /
      together * together;
  const ForwardParams params{
      .maps =
          map_inputs<typename F::QueryTile, typename F::KeyTile, typename F::ValueTile>(problem),
      .plan = plan,
      .size = problem.size,
      .scale = ScoreScale::of(problem),
      .out = problem.out,
      .sinks = problem.sinks,
      .lse = problem.lse,
      .items = items,
      .heads_together = together,
      .closing_heads = static_cast<int>(heads - opening_heads),
      .tickets = static_cast<int*>(workspace),
  };
  const int blocks = std::min(items, hw::multiprocessor_count());
  if (blocks < items) hw::zero_async(workspace, sizeof(int), stream);
  hw::launch<ForwardKernel<F>>(blocks, params, stream);
}

}  // namespace tilesieve::attn::sm90
