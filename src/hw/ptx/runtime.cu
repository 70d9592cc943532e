#include "hw/ptx/runtime.hpp"

#include <cuda_runtime.h>

#include <string>

#include "hw/environment.hpp"
#include "hw/ptx/tma.cuh"
#include "tilesieve/error.hpp"

namespace tilesieve::hw {
namespace {

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    throw Error(Error::Kind::kRuntime, std::string(doing) + ": " + cudaGetErrorString(status));
  }
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

// Looked up at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    if (found == nullptr) throw Error(Error::Kind::kRuntime, "the CUDA driver is too old for TMA");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

struct LaunchConfig {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{};

  LaunchConfig(const detail::Entry& entry, int blocks, Stream stream, LaunchOptions options)
      : config{dim3(blocks), dim3(entry.threads), static_cast<std::size_t>(entry.shared_bytes),
               stream,       attributes,          0} {
    if (options.cluster_blocks > 1) {
      cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
      cluster.id = cudaLaunchAttributeClusterDimension;
      cluster.val.clusterDim = {static_cast<unsigned>(options.cluster_blocks), 1, 1};
    }
    if (options.starts_early) {
      cudaLaunchAttribute& early = attributes[config.numAttrs++];
      early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      early.val.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;  // `config` points into this object
};

}  // namespace

int multiprocessor_count() {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()),
        "counting multiprocessors");
  return usable_multiprocessors(count);
}

void zero_async(void* data, std::size_t bytes, Stream stream) {
  check(cudaMemsetAsync(data, 0, bytes, stream), "clearing a workspace");
}

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  constexpr int kMaxRank = TensorMapSpec::kMaxRank;
  cuuint64_t extents[kMaxRank];
  cuuint64_t strides[kMaxRank];
  cuuint32_t box[kMaxRank];
  cuuint32_t steps[kMaxRank];
  for (int axis = 0; axis < spec.rank; ++axis) {
    extents[axis] = spec.extents[axis];
    // Frameworks leave any stride on an axis of one element, but the encoder checks it.
    strides[axis] = spec.extents[axis] == 1 ? 16 : spec.byte_strides[axis];
    box[axis] = spec.box[axis];
    steps[axis] = 1;
  }
  const auto type = spec.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : spec.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  static_assert(static_cast<int>(Swizzle::k128Bytes) == CU_TENSOR_MAP_SWIZZLE_128B);
  TensorMap map;
  const auto encode = [&] {
    return tensor_map_encoder()(
        &map.encoded, type, spec.rank, const_cast<void*>(spec.data), extents, strides + 1, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(spec.swizzle),
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has launched nothing yet, such as autograd's, has no context bound.
    check(cudaSetDevice(current_device()), "binding the device to this thread");
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::kRuntime,
                "cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

namespace detail {

void allow_shared_bytes(const void* kernel, int bytes, std::atomic<std::uint64_t>& devices_done) {
  const int device = current_device();
  const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
  if ((devices_done.load(std::memory_order_acquire) & bit) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  devices_done.fetch_or(bit, std::memory_order_release);
}

void launch_entry(const Entry& entry, int blocks, const void** arguments, Stream stream,
                  LaunchOptions options) {
  const LaunchConfig launch(entry, blocks, stream, options);
  check(cudaLaunchKernelExC(&launch.config, entry.function, const_cast<void**>(arguments)),
        entry.name);
}

int fitting_clusters(const Entry& entry, int cluster_blocks) {
  const LaunchConfig launch(entry, cluster_blocks, nullptr, {.cluster_blocks = cluster_blocks});
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, entry.function, &launch.config), entry.name);
  return clusters;
}

}  // namespace detail
}  // namespace tilesieve::hw
