// Checks values that the host could not read without waiting: see core/late_errors.hpp.
#pragma once

#include <climits>
#include <concepts>

#include "core/late_errors.hpp"
#include "hw/hw.cuh"

namespace tilesieve::hw {

template <class Check>
concept ValueCheck = requires(const Check check, int index) {
  { check.count() } -> std::same_as<int>;
  { check.is_bad(index) } -> std::same_as<bool>;
  { check.error_at(index) } -> std::same_as<LateError>;
};

// One thread of a launch calls this. The simulator has no slot.
TS_DEVICE void report(LateErrorSlot* slot, const LateError& error) {
  if (slot == nullptr || is_equal(&slot->filled, 1)) return;
  store_global(&slot->error, error);
#ifdef __CUDA_ARCH__
  __threadfence_system();  // the release below orders writes for this GPU alone
#endif
  store_release(&slot->filled, 1);
}

inline constexpr int kCheckThreads = kWarpSize * kWarpSize;

struct CheckVotes {
  Shared<int> first_bad[kWarpSize];
};

// Tells every thread of a block of kCheckThreads whether any entry is bad. Each block looks at all
// of them, and block 0 reports the first.
template <ValueCheck Check>
TS_DEVICE bool find_and_report(const Check& check, LateErrorSlot* slot, CheckVotes& votes) {
  int first = INT_MAX;
  for (int index = check.count() - 1 - thread_index(); index >= 0; index -= kCheckThreads) {
    if (check.is_bad(index)) first = index;
  }
  first = warp_min(first);
  if (lane_index() == 0) {
    store_shared(address_of(votes.first_bad[thread_index() / kWarpSize]), first);
  }
  sync_block();
  first = warp_min(load_shared<int>(address_of(votes.first_bad[lane_index()])));
  if (first == INT_MAX) return false;
  if (block_index() == 0 && thread_index() == 0) report(slot, check.error_at(first));
  return true;
}

}  // namespace tilesieve::hw
