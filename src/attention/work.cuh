// The units in which every attention kernel divides its work.
#pragma once

#include <cstddef>

#include "attention/problem.hpp"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

// The rows that one warp holds of an accumulator.
inline constexpr int kWarpRows = mask::kSlabRows;
// The elements that one tensor-core instruction sums over.
inline constexpr int kProductDepth = 16;

// A tile in shared memory is made of whole panels.
TS_HOST_DEVICE constexpr int in_panels(int channels) { return round_up(channels, 64); }

// The lane's index, for addresses that are not worth a register between their uses.
TS_DEVICE int late_lane() { return hw::opaque(hw::thread_index()) & (hw::kWarpSize - 1); }

// Calls visit.template operator()<shape>() for the shape that serves `size`.
template <const auto& kShapes, std::size_t kIndex = 0, class Visit>
auto with_shape(const Extents& size, Visit visit) {
  constexpr auto kShape = kShapes[kIndex];
  if constexpr (kIndex + 1 < kShapes.size()) {
    if (size.head_dim > kShape.head_dim || size.value_dim > kShape.value_dim) {
      return with_shape<kShapes, kIndex + 1>(size, visit);
    }
  }
  return visit.template operator()<kShape>();
}

}  // namespace tilesieve::attn
