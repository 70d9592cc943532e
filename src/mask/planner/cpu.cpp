#include <cstdint>

#include "mask/planner.hpp"
#include "mask/planner/passes.hpp"

namespace tilesieve::mask {
namespace {

template <class Pass>
void run_pass(const Draft& draft) {
  constexpr int kWorthThreads = 8192;  // keys
  const int per_slice = Pass::tasks_per_slice(draft);
  const std::int64_t slices = draft.plan.slice_count();
#pragma omp parallel for schedule(dynamic, 16) if (slices * draft.plan.kv_len >= kWorthThreads)
  for (std::int64_t task = 0; task < slices * per_slice; ++task) {
    Pass::template run<hw::OneThread>(draft, static_cast<int>(task / per_slice),
                                      static_cast<int>(task % per_slice));
  }
}

template <Phased Pass>
void run_pass(const Draft& draft) {
  for (int job = 0; job < Pass::jobs(draft); ++job) {
    for (int turn = 0; turn < Pass::kPhases * kCrew; ++turn) {
      Pass::template run<hw::OneThread>(draft, job, turn / kCrew, turn % kCrew);
    }
  }
}

}  // namespace

Plan plan_on_cpu(const Plan& outline, void* storage) {
  const Draft draft = lay_out_plan(outline, storage);
  for_each_pass(draft, [&]<class Pass>(Pass) { run_pass<Pass>(draft); });
  return draft.plan;
}

}  // namespace tilesieve::mask
