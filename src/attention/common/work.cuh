// The units in which every attention kernel divides its work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>

#include "attention/problem.hpp"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "tilesieve/error.hpp"

namespace tilesieve::attn {

// The rows that one warp holds of an accumulator.
inline constexpr int kWarpRows = 16;
// The elements that one tensor-core instruction sums over.
inline constexpr int kProductDepth = 16;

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

// Tickets are 32-bit, and every block draws one past the last.
inline int checked_item_count(std::int64_t items) {
  constexpr int kMost = std::numeric_limits<int>::max() / 2;
  if (items > kMost) {
    throw Error(Error::Kind::kValue, "batch x heads x tiles makes " + std::to_string(items) +
                                         " work items; the GPU kernels accept " +
                                         std::to_string(kMost));
  }
  return static_cast<int>(items);
}

// The next number from a counter that all blocks share, for the whole warp.
TS_DEVICE int claim_ticket(int* counter) {
  return hw::shuffle(hw::lane_index() == 0 ? hw::atomic_add(counter, 1) : 0, 0);
}

}  // namespace tilesieve::attn
