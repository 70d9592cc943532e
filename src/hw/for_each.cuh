// The plainest kernel: one call of a function for each index, in any order.
#pragma once

#include <cstdint>

#include "hw/hw.cuh"

namespace tilesieve::hw {

template <class Body>
struct ForEach {
  struct Params {
    Body body;
    std::int64_t count;
  };
  using SharedMemory = NoSharedMemory;
  static constexpr int kThreads = 256;
  static constexpr const char* kName = Body::kName;

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const std::int64_t stride = std::int64_t{block_count()} * kThreads;
    for (std::int64_t index = std::int64_t{block_index()} * kThreads + thread_index();
         index < params.count; index += stride) {
      params.body(index);
    }
  }
};

// `Body` has a `kName` and a call operator. `count` is at least 1.
template <class Body>
void for_each(std::int64_t count, const Body& body, Stream stream) {
  constexpr std::int64_t kMaxBlocks = 1 << 14;
  const std::int64_t blocks = ceil_div<std::int64_t>(count, ForEach<Body>::kThreads);
  launch<ForEach<Body>>(static_cast<int>(min_of(blocks, kMaxBlocks)), {body, count}, stream);
}

}  // namespace tilesieve::hw
