#include "core/late_errors.hpp"

#include <atomic>

#include "core/errors.hpp"

#ifdef TILESIEVE_HAS_CUDA
#include "core/cuda.hpp"
#endif

namespace tilesieve {
namespace {

std::atomic<LateErrorSlot*> the_slot = nullptr;

}  // namespace

#ifdef TILESIEVE_HAS_CUDA
LateErrorSlot* late_error_slot() {
  // Never freed: a graph may be replayed at any time.
  static LateErrorSlot* const slot = [] {
    const RelaxedCapture relaxed;
    void* memory = nullptr;
    check_cuda(
        cudaHostAlloc(&memory, sizeof(LateErrorSlot), cudaHostAllocPortable | cudaHostAllocMapped),
        "allocating pinned memory");
    return the_slot = new (memory) LateErrorSlot{};
  }();
  return slot;
}
#endif

void raise_late_errors() {
  LateErrorSlot* const slot = the_slot;
  if (slot == nullptr || std::atomic_ref(slot->filled) == 0) return;
  const LateError error = slot->error;
  std::atomic_ref(slot->filled) = 0;
  fail_value(error.explain(error),
             ". The GPU found this in an earlier call, whose results are NaN; this call has done "
             "nothing");
}

}  // namespace tilesieve
