// The forward kernel on a paged cache: the same math warps, behind other producers.
// docs/internals/serving.md explains it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "attention/common/paged_call.cuh"
#include "attention/sm90/forward/math.cuh"
#include "attention/sm90/forward/paged_support.cuh"
#include "attention/sm90/forward/paged_widening.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
struct PagedKernel {
  using Params = PagedParams;
  using SharedMemory = typename F::SharedMemory;
  static constexpr int kSupportWarps = F::kSupportGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kThreads = (kSupportWarps + F::kMathWarps) * hw::kWarpSize;
  static constexpr const char* kName = "paged_attention";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::let_next_kernel_start();
    start_block(params.maps, shared, params);
    const int warp = hw::warp_index();
    if (warp < kSupportWarps) {
      hw::shrink_registers<F::kSupportRegisters>();
      if (warp < F::loaders_of(params)) {
        hw::name_role("loader");
        PageLoader<F>(params, shared, warp).run();
      } else if (warp == kSupportWarps - 1) {
        hw::name_role("scheduler");
        schedule_requests<F>(params, shared);
      } else if constexpr (F::kWideners > 0) {
        if (F::wideners_of(params) == 0) return;
        hw::name_role("widener");
        widen_tiles<F>(shared, warp % F::kWideners);
      }
    } else {
      hw::grow_registers<F::kMathRegisters>();
      hw::name_role("math");
      ForwardMath<F>(params, shared, (warp - kSupportWarps) & 15).run();
    }
  }
};

// To TMA, two bytes of e4m3 are one 16-bit element.
inline Operand operand_of(const Pages& cache) {
  const auto stride = [&](int axis) { return cache.tensor.strides[axis] / cache.panels_apart(); };
  return {cache.tensor.data, stride(0), stride(1), stride(2)};
}

// Whether a RowMap can take the pages for its batch entries.
inline bool suits_row_map(const Pages& cache) {
  const Strided& tensor = cache.tensor;
  return cache.is_aligned && tensor.shape[0] > 0 &&
         RowSteps::can_address(tensor, size_of(tensor.dtype));
}

// A box lies in one page and in one tile, and holds whole periods of the swizzle.
inline int box_rows_of(const PagedProblem& problem, int tile_keys) {
  const Requests& requests = problem.requests;
  const int rows = requests.is_packed() ? tile_keys : std::gcd(requests.page_size, tile_keys);
  return rows % 8 == 0 && suits_row_map(problem.keys) && suits_row_map(problem.values) ? rows : 0;
}

template <class Tile>
RowMap map_pages(const Pages& cache, int box_rows) {
  const Strided::Index& shape = cache.tensor.shape;
  return RowMap::of<Tile>(operand_of(cache), static_cast<int>(shape[0]), static_cast<int>(shape[1]),
                          static_cast<int>(shape[2]), cache.row_bytes() / 2, 0, box_rows);
}

template <class F>
void launch_paged_kernel(const PagedProblem& problem, const PagedLayout& layout, Stream stream) {
  using Element = typename F::Element;
  const ForwardProblem& forward = problem.forward;
  const Extents& size = forward.size;
  const PagedSchedule& schedule = layout.schedule;
  const mask::HeadPacking& packing = schedule.tiling.packing;
  const int box_rows = box_rows_of(problem, F::kKeys);
  const RowMap queries = map_q<typename F::QueryTile>(forward, packing.shift,
                                                      packing.spread == 1 ? F::kRows : kWarpRows);
  // Every map is prefetched, so those that are not used must still be maps.
  const InputMaps maps =
      box_rows == 0 ? InputMaps{queries, queries, queries}
                    : InputMaps{queries, map_pages<typename F::KeyTile>(problem.keys, box_rows),
                                map_pages<typename F::ValueTile>(problem.values, box_rows)};
  const PagedParams params{
      {.maps = maps,
       .out_map = RowMap::of<SentPanel<Element>>(forward.out, 1, size.q_len, size.heads,
                                                 size.value_dim, packing.shift),
       .plan = schedule.plan(),
       .results = layout.results,
       .scale = schedule.scale,
       .eviction = hw::Eviction::kNormal,
       .running_sums = layout.running_sums},
      schedule,
      box_rows};
  launch_paged<Element, /*kStartsEarly=*/true>(problem, layout, stream, [&] {
    hw::launch<PagedKernel<F>>(
        std::min({schedule.usual_tickets(), hw::multiprocessor_count(),
                  layout.running_sums != nullptr ? kNominalBlocks : INT32_MAX}),
        params, stream, {.starts_early = true});
  });
}

}  // namespace tilesieve::attn::sm90
