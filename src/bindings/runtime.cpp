// Versions, devices and back ends.
#include "tilesieve/runtime.hpp"

#include <tvm/ffi/container/array.h>

#include "bindings/ffi.hpp"
#include "core/driver.hpp"

namespace tilesieve::bindings {
namespace {

ffi::String string_of(std::string_view text) { return {text.data(), text.size()}; }

ffi::String library_version() { return string_of(version()); }

ffi::String host_compiler() {
#ifdef __clang__
  return __VERSION__;
#else
  return "GCC " __VERSION__;
#endif
}

ffi::Array<ffi::String> backend_names() {
  ffi::Array<ffi::String> names;
  for (const Backend backend : backends()) names.push_back(string_of(backend_name(backend)));
  return names;
}

ffi::Array<ffi::Array<ffi::Any>> gpu_rows() {
  ffi::Array<ffi::Array<ffi::Any>> rows;
  for (const GpuInfo& gpu : gpus()) {
    rows.push_back({gpu.device.index, string_of(gpu.name), gpu.compute_capability,
                    gpu.multiprocessors, gpu.memory_bytes, gpu.l2_bytes});
  }
  return rows;
}

ffi::String reason_for_no_gpu() { return why_no_gpu(); }

ffi::Array<int> runtime_and_driver_versions() {
  const CudaVersions versions = cuda_versions();
  return {versions.runtime, versions.driver};
}

}  // namespace

TILESIEVE_EXPORT(version, library_version)
TILESIEVE_EXPORT(compiler, host_compiler)
TILESIEVE_EXPORT(backends, backend_names)
TILESIEVE_EXPORT(gpus, gpu_rows)
TILESIEVE_EXPORT(why_no_gpu, reason_for_no_gpu)
TILESIEVE_EXPORT(gpu_bytes_held, gpu_bytes_held)
TILESIEVE_EXPORT(cuda_versions, runtime_and_driver_versions)

}  // namespace tilesieve::bindings
