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

// The published rate, from the clock and the bus; 0 if the driver does not tell. In a build with
// CUDA.
double memory_bytes_per_second(Device device);

// Whether the kernels of these back ends were compiled for a GPU. The masks' are like sm80's.
inline bool runs_sm90(const GpuInfo& gpu) { return gpu.compute_capability == 90; }
inline bool runs_sm80(const GpuInfo& gpu) { return gpu.compute_capability >= 80; }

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
