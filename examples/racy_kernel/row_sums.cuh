// A pipelined kernel with a race that tests on a GPU seldom show. docs/tools/checking.md finds it.
#pragma once

#include "hw/hw.cuh"
#include "hw/ring.cuh"

namespace example {

namespace hw = tilesieve::hw;

// Adds up the rows of a [rows, 32] matrix. One warp loads them, and another sums.
template <bool kReleaseTooEarly>
struct RowSums {
  struct Params {
    const float* matrix;
    int rows;
    float* sums;
  };
  struct SharedMemory {
    alignas(16) hw::Shared<float> stages[4][32];
    hw::Ring<4> ring;
  };
  static constexpr int kThreads = 64;
  static constexpr const char* kName = "row_sums";

  static TS_DEVICE void load(const Params& params, SharedMemory& shared) {
    hw::name_role("loader");
    hw::RingWriter ring(shared.ring);
    const float* row = params.matrix;
    for (int i = 0; i < params.rows; ++i, row += 32) {
      auto& stage = shared.stages[ring.acquire()];
      hw::bulk_load(hw::address_of(stage), row, sizeof(stage), ring.expect(sizeof(stage)));
    }
  }

  static TS_DEVICE void add(const Params& params, SharedMemory& shared) {
    hw::name_role("adder");
    hw::RingReader ring(shared.ring);
    float sum = 0;
    for (int i = 0; i < params.rows; ++i) {
      const auto& stage = shared.stages[ring.wait_filled()];
      if (kReleaseTooEarly) ring.release_as_warp();
      sum += hw::load_shared<float>(hw::address_of(stage[hw::lane_index()]));
      hw::fence_async_shared();  // or TMA could overtake the load
      if (!kReleaseTooEarly) ring.release_as_warp();
    }
    hw::store_global(params.sums + hw::lane_index(), sum);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    if (hw::thread_index() == 0) {
      shared.ring.init(1, 1);
      hw::fence_barrier_init();
    }
    hw::sync_block();
    if (hw::warp_index() == 1) {
      add(params, shared);
    } else if (hw::elect_one()) {
      load(params, shared);
    }
  }
};

}  // namespace example
