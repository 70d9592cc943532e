// Reports in CUDA's own terms, for kernels that are not written on the seam.
#pragma once

#include <string>

#include "hw/sim/block.hpp"

namespace tilesieve::hw::sim::cuda {

std::string thread_name(const CudaShape& shape, int block, int thread);

// How to order `second`, which `thread` makes, after `first`.
std::string advice(const Access& first, const Access& second, const Thread& thread);

}  // namespace tilesieve::hw::sim::cuda
