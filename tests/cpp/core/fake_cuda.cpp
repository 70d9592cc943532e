#include "fake_cuda.hpp"

#include <cstdint>

// The names and signatures are CUDA's.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUevent_st {
  cudaStream_t stream = nullptr;
  bool captured = false;
};

namespace {

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Some thread may be capturing at any time, which forbids these calls in the default mode.
cudaError_t unsafe_call(cudaError_t result = cudaSuccess) {
  return capture_mode == cudaStreamCaptureModeRelaxed ? result : cudaErrorStreamCaptureUnsupported;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the fake runtime refused a call"; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps*) { return unsafe_call(); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return unsafe_call(); }

// An address with no memory behind it, and never the same one twice.
cudaError_t cudaMalloc(void** data, size_t bytes) {
  static std::uintptr_t next = 256;
  *data = reinterpret_cast<void*>(std::exchange(next, next + bytes));
  fake_cuda::allocations.insert(*data);
  return unsafe_call();
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t stream) {
  return stream->graph == nullptr ? cudaMalloc(data, bytes) : cudaErrorInvalidValue;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const bool known = fake_cuda::allocations.erase(data) == 1;
  return known && stream->graph == nullptr ? unsafe_call() : cudaErrorInvalidValue;
}

cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) {
  return cudaErrorNotSupported;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  ++fake_cuda::events;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  --fake_cuda::events;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, stream->graph != nullptr};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->captured) return cudaErrorCapturedEvent;
  return unsafe_call(event->stream->busy ? cudaErrorNotReady : cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->captured) return cudaErrorCapturedEvent;
  fake_cuda::host_waits += event->stream->busy ? 1 : 0;
  return unsafe_call();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  stream->waited_for.push_back(event->stream);
  return event->captured == (stream->graph != nullptr) ? cudaSuccess
                                                       : cudaErrorStreamCaptureIsolation;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  *id = reinterpret_cast<std::uintptr_t>(stream);
  return stream->graph == nullptr ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  *status = stream->graph == nullptr ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusActive;
  if (id != nullptr) *id = reinterpret_cast<std::uintptr_t>(stream->graph);
  if (graph != nullptr) *graph = stream->graph;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* held, cudaHostFn_t release,
                                 unsigned, unsigned) {
  *object = new CUuserObject_st{held, release};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned) {
  graph->objects.push_back(*object);
  delete object;
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
