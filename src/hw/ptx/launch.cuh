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
#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::hw {
namespace detail {

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads,
                             1) void entry(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::SharedMemory*>(shared));
}

}  // namespace detail

template <class Kernel>
void launch(int blocks, const typename Kernel::Params& params, Stream stream) {
  using SharedMemory = typename Kernel::SharedMemory;
  constexpr int kBytes = std::is_empty_v<SharedMemory> ? 0 : sizeof(SharedMemory);
  static_assert(kBytes <= kMaxSharedBytes);
  if constexpr (kBytes > 48 * 1024) {
    static std::atomic<std::uint64_t> devices_done{0};
    detail::allow_shared_bytes(reinterpret_cast<const void*>(detail::entry<Kernel>), kBytes,
                               devices_done);
  }
  detail::entry<Kernel><<<blocks, Kernel::kThreads, kBytes, stream>>>(params);
  detail::check_launch(Kernel::kName);
}

}  // namespace tilesieve::hw
