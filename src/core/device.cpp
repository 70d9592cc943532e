#include "core/device.hpp"

#include <string>
#include <vector>

#include "core/driver.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

#ifdef TILESIEVE_HAS_CUDA
#include "core/cuda.hpp"
#endif

namespace tilesieve {
namespace {

struct Census {
  std::vector<GpuInfo> gpus;
  std::string why_none;
};

#ifdef TILESIEVE_HAS_CUDA
std::string cuda_name(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// A build runs on the drivers of its own major version and of later ones.
std::string explain(cudaError_t status) {
  const auto [runtime, driver] = cuda_versions();
  if (driver == 0) return "there is no CUDA driver";
  if (driver / 1000 >= runtime / 1000) return cudaGetErrorString(status);
  std::string text = "the NVIDIA driver is too old: it runs builds up to " + cuda_name(driver) +
                     ", and tilesieve was built with " + cuda_name(runtime) + ". Update it";
  if (runtime < 14000) text += runtime < 13000 ? " to 525 or later" : " to 580 or later";
  if (driver >= 12000) {
    text += ", or use a build with CUDA 12.9: a release wheel, or `make wheel RELEASE=1`";
  }
  return text;
}
#endif

Census take_census() {
#ifdef TILESIEVE_HAS_CUDA
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {{}, explain(status)};
  }
  Census census;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu{};
    check_cuda(cudaGetDeviceProperties(&gpu, index), "reading a GPU's properties");
    census.gpus.push_back({Device::cuda(index), gpu.name, gpu.major * 10 + gpu.minor,
                           gpu.multiProcessorCount, gpu.totalGlobalMem,
                           static_cast<std::size_t>(gpu.l2CacheSize)});
  }
  return census;
#else
  return {{}, "tilesieve was built without CUDA"};
#endif
}

const Census& census() {
  static const Census taken = take_census();
  return taken;
}

}  // namespace

std::string_view version() { return TILESIEVE_VERSION; }

std::vector<GpuInfo> gpus() { return census().gpus; }

const std::string& why_no_gpu() { return census().why_none; }

CudaVersions cuda_versions() {
  CudaVersions versions;
#ifdef TILESIEVE_HAS_CUDA
  versions.runtime = CUDART_VERSION;
  cudaDriverGetVersion(&versions.driver);
#endif
  return versions;
}

const GpuInfo& gpu_info(Device device) {
  const auto& [gpus, why_none] = census();
  if (gpus.empty()) fail_value("device ", device, " cannot be used: ", why_none);
  if (device.index < 0 || device.index >= std::ssize(gpus)) {
    fail_value("device ", device, " does not exist; the last GPU is ", gpus.back().device);
  }
  return gpus[device.index];
}

#ifdef TILESIEVE_HAS_CUDA
double memory_bytes_per_second(Device device) {
  int kilohertz = 0;
  int bits = 0;
  if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device.index) != cudaSuccess ||
      cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device.index) != cudaSuccess) {
    cudaGetLastError();
  }
  return 2e3 * kilohertz * bits / 8;  // two transfers a cycle
}
#endif

DeviceGuard::DeviceGuard(Device device) {
  if (!is_gpu(device)) return;
  gpu_info(device);
#ifdef TILESIEVE_HAS_CUDA
  int current = 0;
  check_cuda(cudaGetDevice(&current), "finding the current device");
  if (current == device.index) return;
  check_cuda(cudaSetDevice(device.index), "choosing a device");
  restore_ = current;
#endif
}

DeviceGuard::~DeviceGuard() {  // NOLINT(modernize-use-equals-default)
#ifdef TILESIEVE_HAS_CUDA
  if (restore_ >= 0) cudaSetDevice(restore_);
#endif
}

}  // namespace tilesieve
