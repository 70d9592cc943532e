// Runs a lambda as a kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "hw/ring.cuh"
#include "hw/sim/fault.hpp"
#include "hw/sim/session.hpp"
#include "hw/tile.cuh"

namespace tilesieve::hw::sim {

struct Scratchpad {
  Tile<BFloat16, 64, 64> tile;
  Barrier barrier;  // set up for one arrival
  Ring<2> ring;     // for one writer and one reader

  [[nodiscard]] SharedAddress at(int byte) const { return tile.panel(0) + byte; }
};

using Body = std::function<void(Scratchpad&)>;

template <int kThreadCount>
struct Snippet {
  using Params = Body;
  using SharedMemory = Scratchpad;
  static constexpr int kThreads = kThreadCount;
  static constexpr const char* kName = "snippet";

  static void run(const Body& body, Scratchpad& shared) {
    if (thread_index() == 0) {
      init_barrier(shared.barrier, 1);
      shared.ring.init(1, 1);
      fence_barrier_init();
    }
    sync_block();
    body(shared);
  }
};

template <int kThreads>
std::optional<Fault> fault_of(const Body& body, int blocks = 1, LaunchOptions options = {}) {
  try {
    launch<Snippet<kThreads>>(blocks, body, nullptr, options);
    return std::nullopt;
  } catch (const Fault& fault) {
    return fault;
  }
}

}  // namespace tilesieve::hw::sim
