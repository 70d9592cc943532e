// The backward kernel: one persistent block on each SM, split into roles. docs/kernels.md explains
// it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/backward_rows.cuh"
#include "attention/sm90/backward_copies.cuh"
#include "attention/sm90/backward_layout.cuh"
#include "attention/sm90/backward_math.cuh"
#include "attention/sm90/backward_schedule.cuh"

namespace tilesieve::attn::sm90 {

template <class B>
struct BackwardKernel {
  using Params = BackwardParams;
  using SharedMemory = typename B::SharedMemory;
  static constexpr int kThreads = (1 + kBackwardGroups) * hw::kWarpgroupSize;
  static constexpr const char* kName = "attention_backward";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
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
          write_query_gradients<B>(params, shared, warp - 2);
        }
      }
    } else {
      hw::grow_registers<B::kMathRegisters>();
      hw::name_role("math");
      // The mask changes nothing, but tells the compiler that the index is not negative.
      BackwardMath<B>(params, shared, (warp - hw::kWarpsPerWarpgroup) & 15).run();
    }
  }
};

template <class B>
void launch_backward(const BackwardProblem& problem, const mask::Plan& plan, void* memory,
                     Stream stream) {
  const ForwardProblem& forward = problem.forward;
  const Extents& size = forward.size;
  const BackwardWorkspace workspace(size, B::kRows, memory);
  const BackwardParams params{
      .maps = {map_q<typename B::QueryTile>(forward), map_k<typename B::KeyTile>(forward),
               map_v<typename B::ValueTile>(forward)},
      .d_out_map = map_operand<typename B::DOutTile>(problem.d_out, size.batch, size.q_len,
                                                     size.heads, size.value_dim),
      .plan = plan,
      .size = size,
      .scale = ScoreScale::of(forward),
      .gradient_scale = forward.scale,
      .d_q = problem.d_q,
      .d_k = problem.d_k,
      .d_v = problem.d_v,
      .workspace = workspace,
      .items = checked_item_count(std::int64_t{size.batch} * size.kv_heads * plan.key_tile_count()),
  };

  using Prepare = PrepareRowsKernel<typename B::Element>;
  const RowParams rows{problem, plan, workspace};
  hw::launch<Prepare>(ceil_div(checked_item_count(Prepare::slabs(rows)), Prepare::kWarps), rows,
                      stream);
  hw::launch<BackwardKernel<B>>(std::min(params.items, hw::multiprocessor_count()), params, stream);
  if (problem.d_sinks != nullptr) hw::launch<SinkGradientKernel>(size.heads, rows, stream);
}

}  // namespace tilesieve::attn::sm90
