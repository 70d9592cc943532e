#include "core/late_errors.hpp"

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "core/errors.hpp"

#ifdef TILESIEVE_HAS_CUDA
#include "core/cuda.hpp"
#endif

namespace tilesieve {
namespace {

struct Flagged {
  int* flag;
  std::string message;
};

struct Registry {
  std::mutex mutex;
  std::vector<Flagged> errors;
} registry;

int* allocate_flag() {
#ifdef TILESIEVE_HAS_CUDA
  const RelaxedCapture relaxed;
  void* flag = nullptr;
  check_cuda(cudaHostAlloc(&flag, sizeof(int), cudaHostAllocPortable | cudaHostAllocMapped),
             "allocating an error flag");
  return static_cast<int*>(flag);
#else
  fail_runtime("tilesieve was built without CUDA");
#endif
}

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

int* new_late_error_flag(std::string message) {
  int* flag = allocate_flag();
  *flag = 0;
  const std::scoped_lock lock(registry.mutex);
  registry.errors.push_back({flag, std::move(message)});
  return flag;
}

void raise_late_errors() {
  const std::scoped_lock lock(registry.mutex);
  for (const auto& [flag, message] : registry.errors) {
    if (std::atomic_ref(*flag).exchange(0) != 0) fail_value(message);
  }
  LateErrorSlot* const slot = the_slot;
  if (slot == nullptr || std::atomic_ref(slot->filled) == 0) return;
  const LateError error = slot->error;
  std::atomic_ref(slot->filled) = 0;
  fail_value(error.explain(error),
             ". The GPU found this in an earlier call, whose results are NaN; this call has done "
             "nothing");
}

}  // namespace tilesieve
