// What a paged call does on any GPU, around its forward kernel: it lays out the workspace, plans,
// and at the end merges the splits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/split_kv.cuh"
#include "attention/schedule/paged_planner.cuh"
#include "hw/check_values.cuh"

namespace tilesieve::attn {

struct PagedLayout {
  PagedSchedule schedule;
  RowResults results;  // without `splits`, which each item has for itself
  Quad* running_sums = nullptr;
  std::size_t bytes = 0;

  // With a null workspace, this only counts bytes.
  PagedLayout(const PagedProblem& problem, mask::TileShape tile, int blocks, void* workspace,
              int segment_tiles = 0, std::size_t running_sums_bytes = 0) {
    const auto reserve = [&](std::size_t size) {
      const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(workspace) + bytes;
      bytes += round_up<std::size_t>(size, kTicketBytes);
      return reinterpret_cast<void*>(address);
    };
    const ForwardProblem& forward = problem.forward;
    schedule = PagedSchedule::of(problem, tile, segment_tiles, blocks, reserve);
    if (segment_tiles > 0) running_sums = static_cast<Quad*>(reserve(running_sums_bytes));
    const std::size_t parts = schedule.most_parts;
    results = {.size = forward.size,
               .packing = schedule.tiling.packing,
               .sinks = forward.sinks,
               .lse = forward.lse,
               .partial_rows = static_cast<PartialRow*>(reserve(parts * sizeof(PartialRow))),
               .partial_sums =
                   static_cast<float*>(reserve(parts * forward.size.value_dim * sizeof(float)))};
  }
};

// Merges the splits, a row to a warp. If any kernel has met a bad value, it spoils all results.
template <class Element, bool kStartsEarly>
struct PagedFinish {
  using Merge = MergeKernel<Element, kStartsEarly, /*kBatch=*/8>;
  struct Params {
    PagedProblem problem;
    RowResults results;
    const PagedSummary* summary;
    const SplitToken* split_tokens;
  };
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = Merge::kWarps;
  static constexpr int kThreads = Merge::kThreads;
  static constexpr const char* kName = "paged_merge";

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    if constexpr (kStartsEarly) hw::wait_for_previous_kernel();
    const PagedSummary summary = hw::load_global(params.summary);
    const int warp = hw::block_index() * kWarps + hw::warp_index();
    const int warps = hw::block_count() * kWarps;
    if (summary.complaints != 0) return spoil(params.problem, warp, warps);
    const Extents& size = params.results.size;
    for (int index = warp; index < summary.split_tokens * size.heads; index += warps) {
      const int head = index % size.heads;
      const float gain = params.problem.values.scales.at(head / size.group_size());
      const SplitToken split = hw::load_global(params.split_tokens + index / size.heads);
      Merge::merge_row(params.results, params.problem.forward.out, {0, split.token, head},
                       split.first_part + head * split.splits, split.splits, gain);
    }
  }

 private:
  // With all bits set, every floating-point format reads as NaN.
  static TS_DEVICE void spoil(const PagedProblem& problem, int warp, int warps) {
    const ForwardProblem& forward = problem.forward;
    const Extents& size = forward.size;
    for (int index = warp; index < size.q_len * size.heads; index += warps) {
      auto* const row = forward.out.row<std::int16_t>(0, index / size.heads, index % size.heads);
      for (int channel = hw::lane_index(); channel < size.value_dim; channel += hw::kWarpSize)
        hw::store_global(row + channel, std::int16_t{-1});
      if (forward.lse != nullptr && hw::lane_index() == 0)
        hw::store_global(forward.lse + index, same_bits<float>(-1));
    }
    if (warp != 0) return;
    const LateError error = first_error<hw::WarpTeam>(problem);
    if (error.explain != nullptr && hw::lane_index() == 0)
      hw::report(problem.complaints.slot, error);
  }
};

// Runs launch_forward() between the two. `kStartsEarly` needs Hopper.
template <class Element, bool kStartsEarly, class Launch>
void launch_paged(const PagedProblem& problem, const PagedLayout& layout, Stream stream,
                  Launch launch_forward) {
  using Finish = PagedFinish<Element, kStartsEarly>;
  const PagedSchedule& schedule = layout.schedule;
  PagedPlanner<kStartsEarly>::launch(schedule, stream);
  launch_forward();
  const int blocks = ceil_div(schedule.most_split_tokens() * schedule.heads, Finish::kWarps);
  hw::launch<Finish>(std::clamp(blocks, 1, 4 * hw::multiprocessor_count()),
                     {problem, layout.results, schedule.summary, schedule.split_tokens}, stream,
                     {.starts_early = kStartsEarly});
}

}  // namespace tilesieve::attn
