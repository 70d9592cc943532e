// A stand-in for the part of the CUDA runtime that buffers use. It runs nothing: it notes what was
// asked of it, so that a test without a GPU can see how uses are ordered and when memory is freed.
#pragma once

#include <cuda_runtime_api.h>

#include <set>
#include <utility>
#include <vector>

// The runtime's headers leave these incomplete.
struct CUuserObject_st {
  void* held;
  cudaHostFn_t release;
};

struct CUgraph_st {
  std::vector<CUuserObject_st> objects;

  void destroy() {
    for (const auto& [held, release] : std::exchange(objects, {})) release(held);
  }
};

struct CUstream_st {
  bool busy = true;                      // whether its events are still pending
  cudaGraph_t graph = nullptr;           // set during a capture
  std::vector<cudaStream_t> waited_for;  // by cudaStreamWaitEvent
};

namespace fake_cuda {

inline std::set<void*> allocations;
inline int events = 0;
inline int host_waits = 0;

}  // namespace fake_cuda
