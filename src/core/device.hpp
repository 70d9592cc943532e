// Which GPUs there are, and which one this thread uses.
#pragma once

#include "tilesieve/runtime.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve {

// Under `if constexpr`, code may name functions that only a build with CUDA defines.
#ifdef TILESIEVE_HAS_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

constexpr bool is_gpu(Device device) { return device.kind == Device::Kind::kCuda; }

// Cached. Throws if there is no such GPU, and says why.
const GpuInfo& gpu_info(Device device);

// Whether the library's kernels were compiled for this GPU.
inline bool has_kernels_for(const GpuInfo& gpu) { return gpu.compute_capability == 90; }

// Makes a GPU the thread's current one for a scope. Does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  [[maybe_unused]] int restore_ = -1;
};

}  // namespace tilesieve
