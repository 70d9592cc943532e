// The pipeline primitives: cp.async and its groups.
#pragma once

#include <cstddef>

#include "hw/sim/cuda/api.hpp"

inline void __pipeline_memcpy_async(void* to, const void* from, std::size_t bytes,
                                    std::size_t zeros = 0) {
  tilesieve::hw::sim::cuda::start_copy(to, from, bytes, bytes - zeros);
}

inline void __pipeline_commit() { tilesieve::hw::sim::cuda::commit_copy_group(); }

inline void __pipeline_wait_prior(std::size_t pending) {
  tilesieve::hw::sim::cuda::wait_copy_groups(pending);
}
