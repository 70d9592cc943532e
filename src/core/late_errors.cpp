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

struct LateError {
  int* flag;
  std::string message;
};

struct Registry {
  std::mutex mutex;
  std::vector<LateError> errors;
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

}  // namespace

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
}

}  // namespace tilesieve
