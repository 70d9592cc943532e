#include <cstdint>

#include "hw/hw.cuh"
#include "hw/warp_team.cuh"
#include "mask/planner.hpp"
#include "mask/planner/passes.hpp"

namespace tilesieve::mask {
namespace {

template <class Pass>
struct PassKernel {
  using Params = Draft;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = Pass::kName;

  static int blocks(const Draft& draft) {
    return static_cast<int>(ceil_div<std::int64_t>(tasks(draft), kWarps));
  }

  static TS_HOST_DEVICE std::int64_t tasks(const Draft& draft) {
    return draft.plan.slice_count() * Pass::tasks_per_slice(draft);
  }

  static TS_DEVICE void run(const Draft& draft, SharedMemory& /*shared*/) {
    const int per_slice = Pass::tasks_per_slice(draft);
    const std::int64_t task = std::int64_t{hw::block_index()} * kWarps + hw::warp_index();
    if (task >= tasks(draft)) return;
    Pass::template run<hw::WarpTeam>(draft, static_cast<int>(task / per_slice),
                                     static_cast<int>(task % per_slice));
  }
};

// A block is a crew.
template <Phased Pass>
struct PassKernel<Pass> {
  using Params = Draft;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = kCrew * hw::kWarpSize;
  static constexpr const char* kName = Pass::kName;

  static int blocks(const Draft& draft) { return Pass::jobs(draft); }

  static TS_DEVICE void run(const Draft& draft, SharedMemory& /*shared*/) {
    TS_NO_UNROLL
    for (int phase = 0; phase < Pass::kPhases; ++phase) {
      if (phase > 0) hw::sync_block();
      Pass::template run<hw::WarpTeam>(draft, hw::block_index(), phase, hw::warp_index());
    }
  }
};

}  // namespace

Plan plan_on_gpu(const Plan& outline, void* storage, Stream stream) {
  const Draft draft = lay_out_plan(outline, storage);
  for_each_pass(draft, [&]<class Pass>(Pass) {
    hw::launch<PassKernel<Pass>>(PassKernel<Pass>::blocks(draft), draft, stream);
  });
  return draft.plan;
}

}  // namespace tilesieve::mask
