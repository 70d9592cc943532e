// The backward kernel: one persistent block on each SM, split into roles. docs/internals/kernels.md
// explains it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "attention/common/backward_rows.cuh"
#include "attention/sm90/backward/layout.cuh"
#include "attention/sm90/backward/loader.cuh"
#include "attention/sm90/backward/math.cuh"
#include "attention/sm90/backward/schedule.cuh"
#include "attention/sm90/backward/writer.cuh"
#include "attention/sm90/send_rows.cuh"

namespace tilesieve::attn::sm90 {

template <class B>
struct BackwardKernel {
  using Params = BackwardParams;
  using SharedMemory = typename B::SharedMemory;
  static constexpr int kThreads = (1 + kBackwardGroups) * hw::kWarpgroupSize;
  static constexpr const char* kName = "attention_backward";

  // A running sum fills only the part of a tray that lies inside dQ, but all of it is read.
  static TS_DEVICE void fill_constants(SharedMemory& shared) {
    constexpr int kChunkBytes = sizeof(Chunk);
    for (int at = hw::thread_index() * kChunkBytes; at < kBackwardGroups * B::Tray::kBytes;
         at += kThreads * kChunkBytes) {
      hw::store_shared(hw::address_of(shared.trays[0]) + at, Chunk{});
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

// lse is subtracted before the scale applies, which a vanishing scale does not allow. Under a soft
// cap it is subtracted later, and a cap of 1 changes no such score.
inline ScoreScale gradient_score_scale(ForwardProblem problem) {
  constexpr float kVanishing = 0x1p-100F;
  if (problem.softcap == 0 && std::abs(problem.scale) < kVanishing) problem.softcap = 1;
  return ScoreScale::of(problem);
}

template <class B>
void launch_backward(const BackwardProblem& problem, const mask::Plan& plan, void* memory,
                     Stream stream) {
  const ForwardProblem& forward = problem.forward;
  const Extents& size = forward.size;
  const BackwardWorkspace workspace(size, B::kRows, memory);
  const ScoreScale scale = gradient_score_scale(forward);
  const BackwardParams params{
      .maps = {map_q<typename B::QueryTile>(forward), map_k<typename B::KeyTile>(forward),
               map_v<typename B::ValueTile>(forward)},
      .d_out_map = map_operand<typename B::DOutTile>(problem.d_out, size.batch, size.q_len,
                                                     size.heads, size.value_dim),
      .d_q_map = map_operand<SentPanel<typename B::Element>>(problem.d_q, size.batch, size.q_len,
                                                             size.heads, size.head_dim),
      .d_k_map = map_operand<typename B::KeyPanel>(problem.d_k, size.batch, size.kv_len,
                                                   size.kv_heads, size.head_dim),
      .d_v_map = map_operand<typename B::KeyPanel>(problem.d_v, size.batch, size.kv_len,
                                                   size.kv_heads, size.value_dim),
      .plan = plan,
      .size = size,
      .scale = scale,
      .gradient_scale = forward.scale,
      .workspace = workspace,
      .items = checked_item_count(std::int64_t{size.batch} * size.kv_heads * plan.key_tile_count()),
  };

  using Prepare = PrepareRowsKernel<typename B::Element>;
  const RowParams rows{problem, plan, workspace,
                       static_cast<float>(std::numbers::log2e / scale.to_exponent)};
  hw::launch<Prepare>(ceil_div(checked_item_count(Prepare::slabs(rows)), Prepare::kWarps), rows,
                      stream);
  hw::launch<BackwardKernel<B>>(std::min(params.items, hw::multiprocessor_count()), params, stream);
  if (problem.d_sinks != nullptr) hw::launch<SinkGradientKernel>(size.heads, rows, stream);
}

}  // namespace tilesieve::attn::sm90
