#include <cstdint>

#include "mask/planner.hpp"
#include "mask/planner_steps.hpp"

namespace tilesieve::mask {
namespace {

struct OneThread {
  static constexpr int kSize = 1;
  static int rank() { return 0; }
  static int min(int value) { return value; }
  static int max(int value) { return value; }
  static int sum(int value) { return value; }
  static std::uint32_t votes(bool flag) { return flag ? 1 : 0; }
  static int count_before(bool /*flag*/) { return 0; }
  template <class T>
  static void store_each(T* address, const T& value) {
    *address = value;
  }
  template <class T>
  static void store(T* address, const T& value) {
    *address = value;
  }
};

template <class Pass>
void run_pass(const Draft& draft) {
  constexpr int kWorthThreads = 256;
  const int per_slice = Pass::tasks_per_slice(draft.plan);
  const std::int64_t tasks = draft.plan.slice_count() * per_slice;
#pragma omp parallel for schedule(dynamic, 16) if (tasks >= kWorthThreads)
  for (std::int64_t task = 0; task < tasks; ++task) {
    Pass::template run<OneThread>(draft, static_cast<int>(task / per_slice),
                                  static_cast<int>(task % per_slice));
  }
}

}  // namespace

Plan plan_on_cpu(const Plan& outline, void* storage) {
  const Draft draft = lay_out_plan(outline, storage);
  for_each_pass(outline, [&]<class Pass>(Pass) { run_pass<Pass>(draft); });
  return draft.plan;
}

}  // namespace tilesieve::mask
