// For the files that call the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/errors.hpp"
#include "tilesieve/allocator.hpp"

namespace tilesieve {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation)
    throw OutOfMemory(std::string(doing) + ": out of memory");
  fail_runtime(doing, ": ", cudaGetErrorString(status));
}

// Lets this thread allocate and query events while any thread captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace tilesieve
