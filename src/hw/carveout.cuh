// An SM divides one memory between L1 and shared memory, as suits the kernels that it runs.
#pragma once

#include <atomic>
#include <cstdint>

#include "hw/hw.cuh"

#ifndef TILESIEVE_SIM
#include "core/cuda.hpp"
#endif

namespace tilesieve::hw {

// Makes `Kernel` do with the smallest L1, on the current device. Otherwise an SM that runs it takes
// no block of the next kernel that needs much shared memory.
template <class Kernel>
void prefer_shared_memory() {
#ifndef TILESIEVE_SIM
  static std::atomic<std::uint64_t> devices_done{0};
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
  if ((devices_done.load(std::memory_order_relaxed) & bit) != 0) return;
  check_cuda(
      cudaFuncSetAttribute(entries::entry<Kernel>, cudaFuncAttributePreferredSharedMemoryCarveout,
                           cudaSharedmemCarveoutMaxShared),
      Kernel::kName);
  devices_done.fetch_or(bit, std::memory_order_relaxed);
#endif
}

}  // namespace tilesieve::hw
