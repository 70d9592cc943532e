#pragma once

#include <cstddef>
#include <type_traits>

#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::hw {
namespace sim {

struct Grid {
  const char* name;
  int blocks;
  int threads;
  int shared_bytes;
  const void* params;
  void (*run)(const void* params, void* shared);
  LaunchOptions options;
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
                 [](const void* erased, void* shared) {
                   Kernel::run(*static_cast<const typename Kernel::Params*>(erased),
                               *static_cast<SharedMemory*>(shared));
                 },
                 options});
}

template <class Kernel>
int resident_clusters(int cluster_blocks) {
  return max_of(multiprocessor_count() / cluster_blocks, 1);
}

}  // namespace tilesieve::hw
