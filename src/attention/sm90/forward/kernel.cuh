// The forward kernel: one persistent block on each SM, split into roles. docs/internals/kernels.md
// explains it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "attention/sm90/forward/layout.cuh"
#include "attention/sm90/forward/math.cuh"
#include "attention/sm90/forward/support.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
struct ForwardKernel {
  using Params = ForwardParams;
  using SharedMemory = typename F::SharedMemory;
  static constexpr int kThreads = (1 + F::kMathGroups) * hw::kWarpgroupSize;
  static constexpr const char* kName = "attention_forward";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::let_next_kernel_start();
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
  const ForwardWork work = ForwardWork::of(problem, plan, workspace, /*unpacks=*/true);
  const SplitKv division = work.division;
  const int out_shift = work.merges ? 0 : division.pack_shift;
  const int blocks = std::min(work.items, hw::multiprocessor_count());
  // Such items are all as long as each other, and their keys are known without reading a plan.
  const bool decodes =
      size.q_len <= F::kRows && !plan.has_mask() && problem.precision == Precision::kNative;
  const bool reads_once = decodes && division.heads_per_tile(size) == size.group_size();
  const bool takes_tickets = blocks < work.items && !decodes;
  const ForwardParams params{
      .maps = {map_q<typename F::QueryTile>(problem, division.pack_shift),
               F::ScoreProduct::map_keys(problem, quantized),
               F::OutputProduct::map_values(problem, quantized)},
      .out_map = map_operand<SentPanel<typename F::Element>>(
          work.out, size.batch * division.splits, size.q_len << (division.pack_shift - out_shift),
          size.heads, size.value_dim, std::min(out_shift, std::countr_zero(unsigned{kWarpRows}))),
      .plan = plan,
      .size = size,
      .scale = ScoreScale::of(problem),
      .division = division,
      .out_shift = out_shift,
      .starts_early = decodes,
      .eviction = reads_once ? hw::Eviction::kFirst : hw::Eviction::kNormal,
      .lse = work.lse,
      .sinks = work.sinks,
      .items = work.items,
      .closing_heads = work.closing_heads,
      .tickets = takes_tickets ? static_cast<int*>(workspace) : nullptr,
      .quantized = quantized,
  };
  if (takes_tickets) hw::zero_async(workspace, sizeof(int), stream);
  hw::launch<ForwardKernel<F>>(blocks, params, stream, {.starts_early = decodes});
  work.merge<typename F::Element, /*kStartsEarly=*/true>(problem, stream);
}

}  // namespace tilesieve::attn::sm90
