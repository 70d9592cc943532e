#pragma once

#include <cstddef>
#include <type_traits>

#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

// Under the thread sanitizer's instrumentation, the simulator sees plain accesses too. GCC leaves
// out the structs that a call takes or returns, so a kernel's calls are all inlined.
#ifdef __SANITIZE_THREAD__
#define TS_SIM_INSTRUMENTED true
#define TS_SIM_KERNEL __attribute__((flatten, noinline))
#else
#define TS_SIM_INSTRUMENTED false
#define TS_SIM_KERNEL
#endif

namespace tilesieve::hw {
namespace sim {

struct CudaShape;

struct Grid {
  const char* name;
  int blocks;
  int threads;
  int shared_bytes;
  const void* params;
  void (*run)(const void* params, void* shared);
  LaunchOptions options;
  int params_bytes = 0;
  bool instrumented = false;
  const CudaShape* cuda_shape = nullptr;  // of a launch with <<<...>>>
  int blocks_per_multiprocessor = 1;
};

void run_grid(const Grid& grid);

}  // namespace sim

int multiprocessor_count();
void zero_async(void* data, std::size_t bytes, Stream stream);

// Returns when the kernel has finished. Throws the first fault that it finds.
template <class Kernel>
void launch(int blocks, const typename Kernel::Params& params, Stream /*stream*/,
            LaunchOptions options = {}) {
  using SharedMemory = typename Kernel::SharedMemory;
  constexpr int kBytes = std::is_empty_v<SharedMemory> ? 0 : sizeof(SharedMemory);
  static_assert(kBytes <= kMaxSharedBytes);
  static_assert(Kernel::kThreads % kWarpSize == 0 && Kernel::kThreads <= 1024);
  sim::run_grid({Kernel::kName, blocks, Kernel::kThreads, kBytes, static_cast<const void*>(&params),
                 [](const void* erased, void* shared) TS_SIM_KERNEL {
                   Kernel::run(*static_cast<const typename Kernel::Params*>(erased),
                               *static_cast<SharedMemory*>(shared));
                 },
                 options, sizeof(params),  // NOLINT(*-sizeof-expression)
                 TS_SIM_INSTRUMENTED, /*cuda_shape=*/nullptr, kBlocksPerMultiprocessor<Kernel>});
}

template <class Kernel>
int resident_clusters(int cluster_blocks) {
  return max_of(multiprocessor_count() / cluster_blocks, 1);
}

}  // namespace tilesieve::hw
