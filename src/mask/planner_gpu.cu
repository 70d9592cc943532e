#include <cstdint>

#include "hw/hw.cuh"
#include "mask/planner.hpp"
#include "mask/planner_steps.hpp"

namespace tilesieve::mask {
namespace {

struct Warp {
  static constexpr int kSize = hw::kWarpSize;
  static TS_DEVICE int rank() { return hw::lane_index(); }
  static TS_DEVICE int min(int value) { return hw::warp_min(value); }
  static TS_DEVICE int max(int value) { return hw::warp_max(value); }
  static TS_DEVICE int sum(int value) { return hw::warp_sum(value); }
  static TS_DEVICE std::uint32_t votes(bool flag) { return hw::ballot(flag); }
  static TS_DEVICE int count_before(bool flag) {
    return hw::count_bits(hw::ballot(flag) & ~hw::ones_from(rank()));
  }
  template <class T>
  static TS_DEVICE void store_each(T* address, const T& value) {
    hw::store_global(address, value);
  }
  template <class T>
  static TS_DEVICE void store(T* address, const T& value) {
    if (rank() == 0) hw::store_global(address, value);
  }
};

template <class Pass>
struct PassKernel {
  using Params = Draft;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = Pass::kName;

  static TS_HOST_DEVICE std::int64_t tasks(const Plan& plan) {
    return plan.slice_count() * Pass::tasks_per_slice(plan);
  }

  static TS_DEVICE void run(const Draft& draft, SharedMemory& /*shared*/) {
    const int per_slice = Pass::tasks_per_slice(draft.plan);
    const std::int64_t task = std::int64_t{hw::block_index()} * kWarps + hw::warp_index();
    if (task >= tasks(draft.plan)) return;
    Pass::template run<Warp>(draft, static_cast<int>(task / per_slice),
                             static_cast<int>(task % per_slice));
  }
};

template <class Pass>
void launch_pass(const Draft& draft, Stream stream) {
  using Kernel = PassKernel<Pass>;
  const auto blocks = ceil_div<std::int64_t>(Kernel::tasks(draft.plan), Kernel::kWarps);
  hw::launch<Kernel>(static_cast<int>(blocks), draft, stream);
}

}  // namespace

Plan plan_on_gpu(const Plan& outline, void* storage, Stream stream) {
  const Draft draft = lay_out_plan(outline, storage);
  for_each_pass(outline, [&]<class Pass>(Pass) { launch_pass<Pass>(draft, stream); });
  return draft.plan;
}

}  // namespace tilesieve::mask
