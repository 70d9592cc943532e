// What every file of bindings needs: tensors, streams, scratch memory and errors across tvm-ffi.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "core/buffer.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::bindings {

namespace ffi = tvm::ffi;

using OptionalTensor = ffi::Optional<ffi::Tensor>;

// An unsupported dtype or device is an error that names the argument.
TensorView view_of(const ffi::TensorView& tensor, std::string_view name);
std::optional<TensorView> view_of(const OptionalTensor& tensor, std::string_view name);
inline TensorView view_of(const ffi::Tensor& tensor, std::string_view name) {
  return view_of(ffi::TensorView(tensor), name);
}

DType dtype_of(DLDataType dtype, std::string_view name);
Device device_of(DLDevice device, std::string_view name);
DLDevice dlpack_device(Device device);

// The current stream of the framework whose tensors the call in progress received.
Stream current_stream(Device device);

inline std::string_view text_of(const ffi::String& text) { return {text.data(), text.size()}; }

// A workspace for work on the current stream. It comes from the framework's allocator where there
// is one, so that the framework's cache, statistics and graph pools apply.
class Scratch {
 public:
  Scratch(std::size_t bytes, Device device);

  [[nodiscard]] Workspace workspace() const { return workspace_; }

 private:
  Workspace workspace_;
  OptionalTensor borrowed_;
  std::optional<Buffer::Use> own_;
};

[[noreturn]] void rethrow_for_python(const Error& error);

template <auto kFunction>
struct Translated;

template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Translated<kFunction> {
  static Result call(Arguments... arguments) {
    try {
      return kFunction(std::forward<Arguments>(arguments)...);
    } catch (const Error& error) {
      rethrow_for_python(error);
    }
  }
};

}  // namespace tilesieve::bindings

// Makes `function` callable as `_native.library().name`. An Error becomes a ValueError, a TypeError
// or a RuntimeError. The call releases the GIL.
#define TILESIEVE_EXPORT(name, function) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, ::tilesieve::bindings::Translated<function>::call)
