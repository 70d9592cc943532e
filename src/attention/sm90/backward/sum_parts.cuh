// Where items had only a part of their heads, this adds up their dK and dV, in a fixed order.
#pragma once

#include "attention/common/store_rows.cuh"
#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// A block sums one panel at a time, each thread its own registers of it.
template <class B>
struct SumPartsKernel {
  using Element = typename B::Element;
  struct Params {
    Operand d_k, d_v;
    Extents size;
    mask::Plan plan;
    BackwardSchedule schedule;
    BackwardWorkspace workspace;
    float gradient_scale;
  };
  struct SharedMemory {
    hw::Tile<Element, kWarpRows, kStagedColumns> staging[hw::kWarpsPerWarpgroup];
  };
  static constexpr int kThreads = hw::kWarpgroupSize;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr const char* kName = "attention_sum_parts";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const BackwardOrder order = hw::load_global(params.workspace.order());
    if (order.closing.parts == 1) return;
    const int warp = hw::warp_index();
    const int tasks = order.all.items * order.closing.replicas * B::kSlotPanels;
    for (int task = hw::block_index(); task < tasks; task += hw::block_count()) {
      const int panel = task % B::kSlotPanels;
      hw::Accumulator<kPieceSide> sums{};
      for (int part = 0; part < order.closing.parts; ++part) {
        const int slot = task / B::kSlotPanels * order.closing.parts + part;
        const Quad* const quads =
            reinterpret_cast<const Quad*>(params.workspace.partial_panel(slot, panel)) +
            (warp * B::kSlabBytes / int{sizeof(Quad)} + hw::lane_index());
        TS_UNROLL
        for (int i = 0; i < sums.kSize; i += 4) {
          const Quad quad = hw::load_global(quads + i / 4 * hw::kWarpSize);
          TS_UNROLL
          for (int j = 0; j < 4; ++j) sums[i + j] += quad[j];
        }
      }

      const KeyItem item = params.schedule.split_item(params.plan, order, task / B::kSlotPanels);
      const mask::Range keys = params.plan.key_tile(item.mask_slice, item.key_tile).keys;
      const int key = keys.begin + panel / B::kPanels * kWarpgroupRows + warp * kWarpRows;
      const bool of_keys = panel % B::kPanels < B::kPiecesAcross;
      const int column = (panel % B::kPanels - (of_keys ? 0 : B::kPiecesAcross)) * kPieceSide;
      const Operand to = of_keys ? params.d_k : params.d_v;
      const float factor = of_keys ? params.gradient_scale : 1;
      store_rows<Element>(
          sums, {factor, factor}, shared.staging[warp],
          {to.row<Element>(item.batch, key, item.kv_head) + column, to.row_stride, keys.end - key,
           (of_keys ? params.size.head_dim : params.size.value_dim) - column});
    }
  }
};

}  // namespace tilesieve::attn::sm90
