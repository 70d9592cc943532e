// Starts kernels. A kernel is a struct with
//   Params, SharedMemory   its argument and the layout of its shared memory;
//   kThreads, kName        the block's size, and a name for reports;
//   run(params, shared)    what each thread does.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hw/ptx/runtime.hpp"
#include "hw/ptx/stamps.cuh"
#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

// One kernel may be compiled for several architectures, in different files. Under one name, the
// linker would keep only one of them.
#define TS_PASTE(first, second) first##second
#define TS_NAMESPACE_FOR(architecture) TS_PASTE(compute_, architecture)
#define TS_THIS_ARCHITECTURE TS_NAMESPACE_FOR(__CUDA_ARCH_LIST__)

namespace tilesieve::hw {
inline namespace TS_THIS_ARCHITECTURE {
namespace entries {

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads, kBlocksPerMultiprocessor<Kernel>) void entry(
    const __grid_constant__ typename Kernel::Params params, Tracing tracing) {
  tracing.start();
  extern __shared__ __align__(1024) std::byte shared[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::SharedMemory*>(shared));
}

// The kernel, ready to start on the current device.
template <class Kernel>
detail::Entry prepared_entry() {
  using SharedMemory = typename Kernel::SharedMemory;
  constexpr int kBytes = std::is_empty_v<SharedMemory> ? 0 : sizeof(SharedMemory);
  static_assert(kBytes <= kMaxSharedBytes);
  const auto* function = reinterpret_cast<const void*>(entry<Kernel>);
  if constexpr (kBytes > 48 * 1024) {
    static std::atomic<std::uint64_t> devices_done{0};
    detail::allow_shared_bytes(function, kBytes, devices_done);
  }
  return {function, Kernel::kName, Kernel::kThreads, kBytes};
}

}  // namespace entries

template <class Kernel>
void launch(int blocks, const typename Kernel::Params& params, Stream stream,
            LaunchOptions options = {}) {
  const void* arguments[] = {&params, &tracing};
  detail::launch_entry(entries::prepared_entry<Kernel>(), blocks, arguments, stream, options);
}

// How many clusters a persistent kernel starts: as many as run at once, and at least one.
template <class Kernel>
int resident_clusters(int cluster_blocks) {
  const int by_count = multiprocessor_count() * kBlocksPerMultiprocessor<Kernel> / cluster_blocks;
  // SMs come in pairs, in groups of uneven size; a cluster cannot span two groups.
  if (cluster_blocks <= 2) return max_of(by_count, 1);
  const int by_groups = detail::fitting_clusters(entries::prepared_entry<Kernel>(), cluster_blocks);
  return max_of(min_of(by_count, by_groups), 1);
}

}  // namespace TS_THIS_ARCHITECTURE
}  // namespace tilesieve::hw
