// The backward kernel: one persistent block on each SM, split into roles. docs/internals/kernels.md
// explains it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/backward_rows.cuh"
#include "attention/sm90/backward/deferred_dq.cuh"
#include "attention/sm90/backward/layout.cuh"
#include "attention/sm90/backward/loader.cuh"
#include "attention/sm90/backward/schedule.cuh"
#include "attention/sm90/backward/split_products.cuh"
#include "attention/sm90/backward/sum_parts.cuh"
#include "attention/sm90/backward/uneven_dq.cuh"
#include "attention/sm90/backward/writer.cuh"
#include "attention/sm90/epilogue.cuh"

namespace tilesieve::attn::sm90 {

// One pipeline runs through all of the block's work items. `warp` counts through the math warps.
template <class B>
TS_DEVICE void differentiate_key_tiles(const BackwardParams& params,
                                       typename B::SharedMemory& shared, int warp) {
  BackwardStages<B> math(params, shared, warp);
  const BackwardStep first = math.next_step();
  if (first.flags.stop()) return;
  math.start(first);
  run_pipeline(typename B::Pipeline{}, math, first.flags);
  hw::stamp(hw::Stage::kEnd);
}

template <class B>
struct BackwardKernel {
  using Params = BackwardParams;
  using SharedMemory = typename B::SharedMemory;
  static constexpr int kThreads = (1 + kBackwardGroups) * hw::kWarpgroupSize;
  static constexpr const char* kName = "attention_backward";

  // A running sum fills only the part of a staging buffer that lies inside dQ, but all of it is
  // read.
  static TS_DEVICE void fill_constants(SharedMemory& shared) {
    constexpr int kChunkBytes = sizeof(Chunk);
    for (int at = hw::thread_index() * kChunkBytes; at < kBackwardGroups * B::Staging::kBytes;
         at += kThreads * kChunkBytes) {
      hw::store_shared(hw::address_of(shared.staging[0]) + at, Chunk{});
    }
    if (hw::warp_index() == 0) shared.pickers.fill();
    hw::fence_async_shared();
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    fill_constants(shared);
    start_block(params.maps, shared);
    const int warp = hw::warp_index();
    if (warp < hw::kWarpsPerWarpgroup) {
      hw::shrink_registers<B::kSupportRegisters>();
      if (warp == 0) {
        hw::name_role("scheduler");
        schedule_key_tiles<B>(params, shared);
      } else if (hw::elect_one()) {
        if (warp == 1) {
          hw::name_role("loader");
          load_key_tile_operands<B>(params, shared);
        } else {
          hw::name_role("writer");
          GradientWriter<B>(params, shared, warp - 2).run();
        }
      }
    } else {
      hw::grow_registers<B::kMathRegisters>();
      hw::name_role("math");
      // The mask changes nothing, but tells the compiler that the index is not negative.
      differentiate_key_tiles<B>(params, shared, (warp - hw::kWarpsPerWarpgroup) & 15);
    }
  }
};

template <class Element, BackwardShape kShape>
void launch_backward(const BackwardProblem& problem, const mask::Plan& plan, void* memory,
                     Stream stream) {
  const ForwardProblem& forward = problem.forward;
  const Extents& size = forward.size;
  using B = Backward<Element, kShape>;
  const BackwardWorkspace workspace = kShape.workspace(forward, memory);
  const ScoreScale scale = ScoreScale::invertible(forward);
  const RowParams rows =
      RowParams::of(problem, plan, workspace, scale, /*ticket_steps=*/24, kShape.spacing());
  const BackwardParams params{
      .maps = {map_q<typename B::QueryTile>(forward), map_k<typename B::KeyTile>(forward),
               map_v<typename B::ValueTile>(forward)},
      .d_out_map = RowMap::of<typename B::DOutTile>(problem.d_out, size.batch, size.q_len,
                                                    size.heads, size.value_dim),
      .d_q_map = RowMap::of<SentPanel<typename B::Element>>(problem.d_q, size.batch, size.q_len,
                                                            size.heads, size.head_dim),
      .d_k_map = RowMap::of<typename B::KeyPanel>(problem.d_k, size.batch, size.kv_len,
                                                  size.kv_heads, size.head_dim),
      .d_v_map = RowMap::of<typename B::KeyPanel>(problem.d_v, size.batch, size.kv_len,
                                                  size.kv_heads, size.value_dim),
      .plan = plan,
      .size = size,
      .group = size.group_size(),
      .scale = scale,
      .gradient_scale = forward.scale,
      .workspace = workspace,
      .schedule = rows.schedule,
      .modifier = {forward, scale},
  };
  const auto launch_kernels = [&] {
    using SumParts = SumPartsKernel<B>;
    const int multiprocessors = hw::multiprocessor_count();
    hw::launch<BackwardKernel<B>>(std::min(rows.schedule.most_tickets(), multiprocessors), params,
                                  stream, {.starts_early = true});
    if (workspace.slots() == 0) return;
    hw::launch<SumParts>(
        std::min(workspace.slots() * B::kSlotPanels / 2,
                 SumParts::kBlocksPerMultiprocessor * multiprocessors),
        {problem.d_k, problem.d_v, size, plan, rows.schedule, workspace, forward.scale}, stream);
  };
  if constexpr (kShape.modifies) {
    prepare_row_numbers(rows, stream);
    launch_kernels();
    finish_with_row_numbers(rows, stream);
  } else {
    prepare_rows<Element, RowTerms, /*kNextStartsEarly=*/true>(rows, stream);
    launch_kernels();
    sum_sink_gradients<RowTerms>(rows, stream);
  }
}

}  // namespace tilesieve::attn::sm90
