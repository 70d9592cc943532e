// Arrays and a GPU timer for callers that bring no framework. They use the default stream.
#include <tvm/ffi/container/shape.h>

#include <cstdint>

#include "bindings/ffi.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

#ifdef TILESIEVE_HAS_CUDA
#include "core/cuda.hpp"
#endif

namespace tilesieve::bindings {
namespace {

void synchronize(DLDevice device) {
  const DeviceGuard guard(device_of(device, "device"));
#ifdef TILESIEVE_HAS_CUDA
  if (device.device_type != kDLCPU) check_cuda(cudaDeviceSynchronize(), "waiting for the GPU");
#endif
}

// The method names are those that Tensor::FromNDAlloc calls.
// NOLINTBEGIN(readability-identifier-naming)
struct Allocator {
  bool leaves_library;
  std::shared_ptr<Buffer> buffer;

  void AllocData(DLTensor* tensor) {
    const Device device = device_of(tensor->device, "device");
    const DeviceGuard guard(device);
    buffer = Buffer::allocate(ffi::GetDataSize(*tensor), Queue::of(device, nullptr));
    tensor->data = buffer->data();
  }

  void FreeData(DLTensor* tensor) const noexcept {
    try {
      // Another framework may have used the array on streams that are unknown here.
      if (leaves_library) synchronize(tensor->device);
      const Device device = device_of(tensor->device, "device");
      const DeviceGuard guard(device);
      const Buffer::Use last_use(buffer, Access::kWrite, Queue::of(device, nullptr));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down
    }
  }
};

struct Alias {
  ffi::Tensor owner;

  void AllocData(DLTensor* tensor) const {
    tensor->data = static_cast<std::byte*>(owner.data_ptr()) + owner.byte_offset();
  }
  void FreeData(DLTensor* /*tensor*/) const {}
};
// NOLINTEND(readability-identifier-naming)

ffi::Tensor empty_array(const ffi::Shape& shape, DLDataType dtype, DLDevice device,
                        bool leaves_library) {
  return ffi::Tensor::FromNDAlloc(Allocator{leaves_library}, shape, dtype, device);
}

// The same memory under another dtype of the same size.
ffi::Tensor reinterpret_array(const ffi::Tensor& array, DLDataType dtype) {
  if (dtype.bits != array.dtype().bits) fail_type("dtype must have ", +array.dtype().bits, " bits");
  return ffi::Tensor::FromNDAllocStrided(Alias{array}, array.shape(), array.strides(), dtype,
                                         array.device());
}

// Python's Tensor does not tell this in tvm-ffi 0.1.11.
std::int64_t array_address(ffi::TensorView array) {
  return reinterpret_cast<std::intptr_t>(array.data_ptr()) +
         static_cast<std::int64_t>(array.byte_offset());
}

void copy_array(ffi::TensorView destination, ffi::TensorView source) {
  const TensorView to = view_of(destination, "destination");
  const TensorView from = view_of(source, "source");
  require_dtype(from, "source", to.dtype);
  if (!is_contiguous(to) || !is_contiguous(from) || element_count(to) != element_count(from)) {
    fail_value("only contiguous arrays of one size can be copied, got ", shape_text(from), " and ",
               shape_text(to));
  }
  const Device device = is_gpu(to.device) ? to.device : from.device;
  const DeviceGuard guard(device);
  copy_bytes(to.data, from.data, element_count(to) * size_of(to.dtype), Queue::of(device, nullptr));
}

#ifdef TILESIEVE_HAS_CUDA
class Event {
 public:
  Event() { check_cuda(cudaEventCreate(&event_), "creating an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  [[nodiscard]] cudaEvent_t get() const { return event_; }
  void record() const { check_cuda(cudaEventRecord(event_, nullptr), "recording an event"); }

 private:
  cudaEvent_t event_ = nullptr;
};
#endif

// Makes `stream` wait for what the default stream holds now.
void hand_over(DLDevice device, [[maybe_unused]] std::int64_t stream) {
  const DeviceGuard guard(device_of(device, "device"));
#ifdef TILESIEVE_HAS_CUDA
  const Event ready;
  ready.record();
  check_cuda(cudaStreamWaitEvent(reinterpret_cast<Stream>(stream), ready.get()),
             "ordering two streams");
#endif
}

double gpu_seconds(DLDevice device, [[maybe_unused]] const ffi::Function& work) {
  const DeviceGuard guard(device_of(device, "device"));
  float milliseconds = 0;
#ifdef TILESIEVE_HAS_CUDA
  const Event start;
  const Event stop;
  start.record();
  work();
  stop.record();
  check_cuda(cudaEventSynchronize(stop.get()), "waiting for the GPU");
  check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a timer");
#endif
  return milliseconds * 1e-3;
}

}  // namespace

TILESIEVE_EXPORT(empty_array, empty_array)
TILESIEVE_EXPORT(reinterpret_array, reinterpret_array)
TILESIEVE_EXPORT(array_address, array_address)
TILESIEVE_EXPORT(copy_array, copy_array)
TILESIEVE_EXPORT(hand_over, hand_over)
TILESIEVE_EXPORT(synchronize, synchronize)
TILESIEVE_EXPORT(gpu_seconds, gpu_seconds)

}  // namespace tilesieve::bindings
