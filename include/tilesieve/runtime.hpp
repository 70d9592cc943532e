#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "tilesieve/tensor.hpp"

namespace tilesieve {

/// The library's version, such as "0.1.0".
TILESIEVE_API std::string_view version();

/// The back ends that run on this machine, fastest first.
TILESIEVE_API std::vector<Backend> backends();

/// "auto", "sm90", "sm80", "cpu" or "sim".
TILESIEVE_API std::string_view backend_name(Backend backend);
TILESIEVE_API Backend backend_from_name(std::string_view name);

struct GpuInfo {
  Device device;
  std::string name;
  int compute_capability = 0;  ///< 90 for Hopper
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  std::size_t l2_bytes = 0;
};

/// Empty without a driver, and in a build without CUDA.
TILESIEVE_API std::vector<GpuInfo> gpus();

/// In CUDA's encoding, 12080 for 12.8.
struct CudaVersions {
  int runtime = 0;  ///< what the library was built with; 0 in a build without CUDA
  int driver = 0;   ///< the newest that the driver supports; 0 without one
};

TILESIEVE_API CudaVersions cuda_versions();

}  // namespace tilesieve
