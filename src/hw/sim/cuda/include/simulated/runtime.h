// The run time's calls. None returns an error: what would fail on a GPU ends the check instead.
#pragma once

#include <cstddef>

#include "language.h"

#define CUDART_VERSION 13000

enum cudaError { cudaSuccess };
using cudaError_t = cudaError;
using cudaStream_t = tilesieve::Stream;
using cudaEvent_t = struct CUevent_st*;

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};

enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrWarpSize,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
};

inline constexpr unsigned cudaHostAllocDefault = 0;
inline constexpr unsigned cudaMemAttachGlobal = 1;

// A Hopper card with few SMs.
struct cudaDeviceProp {
  char name[256] = "tilesieve's simulator";
  int major = 9;
  int minor = 0;
  int multiProcessorCount = tilesieve::hw::multiprocessor_count();
  int warpSize = tilesieve::hw::kWarpSize;
  int maxThreadsPerBlock = 1024;
  int maxThreadsPerMultiProcessor = 2048;
  int maxThreadsDim[3] = {1024, 1024, 64};
  int maxGridSize[3] = {0x7fffffff, 65535, 65535};
  std::size_t totalGlobalMem = tilesieve::hw::sim::cuda::kMostGlobalBytes;
  std::size_t sharedMemPerBlock = 48 * 1024;
  std::size_t sharedMemPerBlockOptin = tilesieve::hw::kMaxSharedBytes;
};

#define TS_SIM_SITE tilesieve::hw::Site site = {}

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaDeviceReset() { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaSuccess"; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaSetDevice(int device, TS_SIM_SITE) {
  if (device != 0) tilesieve::hw::sim::cuda::refuse("a second device", site);
  return cudaSuccess;
}

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return *properties = {}, cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp card;
  const int values[] = {card.multiProcessorCount,
                        card.warpSize,
                        card.maxThreadsPerBlock,
                        static_cast<int>(card.sharedMemPerBlock),
                        static_cast<int>(card.sharedMemPerBlockOptin),
                        card.major,
                        card.minor};
  return *value = values[attribute], cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel*, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    tilesieve::hw::sim::cuda::allow_dynamic_bytes(value);
  }
  return cudaSuccess;
}

template <class T>
cudaError_t cudaMalloc(T** data, std::size_t bytes, TS_SIM_SITE) {
  using namespace tilesieve::hw::sim::cuda;
  return *data = static_cast<T*>(allocate(bytes, Memory::kDevice, site)), cudaSuccess;
}

template <class T>
cudaError_t cudaMallocManaged(T** data, std::size_t bytes, unsigned = 0, TS_SIM_SITE) {
  using namespace tilesieve::hw::sim::cuda;
  return *data = static_cast<T*>(allocate(bytes, Memory::kSharedWithHost, site)), cudaSuccess;
}

template <class T>
cudaError_t cudaMallocHost(T** data, std::size_t bytes, unsigned flags = 0, TS_SIM_SITE) {
  return cudaMallocManaged(data, bytes, flags, site);
}

template <class T>
cudaError_t cudaHostAlloc(T** data, std::size_t bytes, unsigned flags, TS_SIM_SITE) {
  return cudaMallocManaged(data, bytes, flags, site);
}

template <class T>
cudaError_t cudaMallocAsync(T** data, std::size_t bytes, cudaStream_t, TS_SIM_SITE) {
  return cudaMalloc(data, bytes, site);
}

inline cudaError_t cudaFree(void* data, TS_SIM_SITE) {
  return tilesieve::hw::sim::cuda::deallocate(data, site), cudaSuccess;
}

inline cudaError_t cudaFreeHost(void* data, TS_SIM_SITE) { return cudaFree(data, site); }

inline cudaError_t cudaFreeAsync(void* data, cudaStream_t, TS_SIM_SITE) {
  return cudaFree(data, site);
}

inline cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                              TS_SIM_SITE) {
  const bool both = kind == cudaMemcpyDeviceToDevice;
  tilesieve::hw::sim::cuda::copy_bytes({to, both || kind == cudaMemcpyHostToDevice},
                                       {from, both || kind == cudaMemcpyDeviceToHost}, bytes, site);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t = nullptr, TS_SIM_SITE) {
  return cudaMemcpy(to, from, bytes, kind, site);
}

template <class T>
cudaError_t cudaMemcpyToSymbol(T& symbol, const void* from, std::size_t bytes,
                               std::size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                               TS_SIM_SITE) {
  return cudaMemcpy((char*)&symbol + offset, from, bytes, kind, site);
}

template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, T& symbol, std::size_t bytes, std::size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost, TS_SIM_SITE) {
  return cudaMemcpy(to, (const char*)&symbol + offset, bytes, kind, site);
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  return *address = (void*)&symbol, cudaSuccess;
}

inline cudaError_t cudaMemset(void* to, int byte, std::size_t bytes, TS_SIM_SITE) {
  return tilesieve::hw::sim::cuda::fill_bytes(to, byte, bytes, site), cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, std::size_t bytes, cudaStream_t = nullptr,
                                   TS_SIM_SITE) {
  return cudaMemset(to, byte, bytes, site);
}

inline cudaError_t cudaStreamCreate(cudaStream_t* stream, TS_SIM_SITE) {
  *stream = static_cast<cudaStream_t>(tilesieve::hw::sim::cuda::create_stream(site));
  return cudaSuccess;
}

inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// Timing code runs, but the simulator knows nothing of time: every span is NaN.
inline cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = nullptr, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t = nullptr) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return *milliseconds = __builtin_nanf(""), cudaSuccess;
}
