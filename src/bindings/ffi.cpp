#include "bindings/ffi.hpp"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <array>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "tilesieve/allocator.hpp"

namespace tilesieve::bindings {
namespace {

// Whether the call in progress received tensors of a framework that lends its allocator.
bool has_framework_allocator() { return TVMFFIEnvGetDLPackManagedTensorAllocator() != nullptr; }

// For the framework's current stream.
ffi::Tensor allocate_from_framework(std::size_t bytes, Device device) {
  const auto length = static_cast<std::int64_t>(bytes);
  try {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&length, 1),
                                     {kDLUInt, 8, 1}, dlpack_device(device));
  } catch (const ffi::Error& error) {
    // PyTorch calls every failure here a MemoryError.
    const std::string message = error.message();
    if (message.find("out of memory") != std::string::npos) throw OutOfMemory(message);
    fail_runtime(message);
  }
}

[[gnu::constructor]] void take_masks_from_the_framework() {
  set_allocator([](std::size_t bytes, Device device, Stream stream) -> std::shared_ptr<void> {
    if (!has_framework_allocator() || stream != current_stream(device)) return nullptr;
    const auto tensor = std::make_shared<ffi::Tensor>(allocate_from_framework(bytes, device));
    return {tensor, tensor->data_ptr()};
  });
}

}  // namespace

DType dtype_of(DLDataType dtype, std::string_view name) {
  struct Entry {
    int code;
    int bits;
    DType dtype;
  };
  static constexpr std::array<Entry, 12> kEntries{{
      {kDLBfloat, 16, DType::kBFloat16},
      {kDLFloat, 16, DType::kFloat16},
      {kDLFloat, 32, DType::kFloat32},
      {kDLFloat, 64, DType::kFloat64},
      {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
      {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
      {kDLBool, 8, DType::kBool},
      {kDLUInt, 8, DType::kUInt8},
      {kDLInt, 8, DType::kInt8},
      {kDLInt, 16, DType::kInt16},
      {kDLInt, 32, DType::kInt32},
      {kDLInt, 64, DType::kInt64},
  }};
  for (const Entry& entry : kEntries) {
    if (entry.code == dtype.code && entry.bits == dtype.bits && dtype.lanes == 1) {
      return entry.dtype;
    }
  }
  // tvm-ffi has no name for these.
  if (dtype.code == kDLComplex)
    fail_type(name, " has dtype complex", +dtype.bits, ", which is not supported");
  fail_type(name, " has dtype ", ffi::DLDataTypeToString(dtype), ", which is not supported");
}

Device device_of(DLDevice device, std::string_view name) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return Device::cpu();
    case kDLCUDA:
    case kDLCUDAManaged:
      return Device::cuda(device.device_id);
    default:
      fail_value(name, " is on a device of DLPack type ", static_cast<int>(device.device_type),
                 "; the CPU and CUDA GPUs are accepted");
  }
}

DLDevice dlpack_device(Device device) { return {is_gpu(device) ? kDLCUDA : kDLCPU, device.index}; }

TensorView view_of(const ffi::TensorView& tensor, std::string_view name) {
  if (tensor.ndim() > TensorView::kMaxRank) {
    fail_value(name, " has ", tensor.ndim(), " axes; at most ", TensorView::kMaxRank,
               " are accepted");
  }
  TensorView view{static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset(),
                  dtype_of(tensor.dtype(), name), device_of(tensor.device(), name), tensor.ndim()};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = tensor.size(axis);
    view.strides[axis] = tensor.stride(axis);
  }
  return view;
}

std::optional<TensorView> view_of(const OptionalTensor& tensor, std::string_view name) {
  if (!tensor.has_value()) return std::nullopt;
  return view_of(*tensor, name);
}

Stream current_stream(Device device) {
  return is_gpu(device) ? static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, device.index)) : nullptr;
}

Scratch::Scratch(std::size_t bytes, Device device) {
  if (bytes == 0) return;
  if (has_framework_allocator()) {
    borrowed_ = allocate_from_framework(bytes, device);
    workspace_ = {(*borrowed_).data_ptr(), bytes};
    return;
  }
  const DeviceGuard guard(device);
  const Queue queue = Queue::of(device, current_stream(device));
  auto buffer = Buffer::allocate(bytes, queue);
  workspace_ = {buffer->data(), bytes};
  own_.emplace(std::move(buffer), Access::kWrite, queue);
}

void rethrow_for_python(const Error& error) {
  if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) {
    throw ffi::Error("tilesieve.OutOfMemory", error.what(), "");
  }
  const char* kind = error.kind() == Error::Kind::kValue  ? "ValueError"
                     : error.kind() == Error::Kind::kType ? "TypeError"
                                                          : "RuntimeError";
  throw ffi::Error(kind, error.what(), "");
}

}  // namespace tilesieve::bindings
