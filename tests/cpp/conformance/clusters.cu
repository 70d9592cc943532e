// Clusters: multicast, arrivals and reads across blocks, and kernels that start early.
#include <type_traits>

#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kClusterBlocks = 4;
constexpr int kRowFloats = 32;

// Each block sends its row of the tensor to all, then shows the row that its neighbour received
// from the block after that. It ends only when that neighbour's reader has finished.
struct PassRows {
  struct Params {
    hw::TensorMap rows;
    hw::Vector<float, 4>* seen;
  };
  struct SharedMemory {
    alignas(128) hw::Shared<float[kRowFloats]> rows[kClusterBlocks];
    hw::Barrier filled;
    hw::Barrier read;
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "pass_rows";

  static TS_DEVICE void run(const Params& params, SharedMemory& memory) {
    SharedMemory& shared = hw::with_address_in_register(memory);
    const int rank = hw::cluster_rank();
    const int lane = hw::lane_index();
    if (lane == 0) hw::init_barrier(shared.read, kRowFloats / 4);
    set_up(shared.filled);
    hw::sync_cluster();
    hw::wait_for_previous_kernel();
    if (lane == 0) {
      hw::arrive_expecting(shared.filled, sizeof(shared.rows));
      hw::tma_multicast(hw::address_of(shared.rows[rank]), params.rows, {0, hw::block_index(), 0},
                        shared.filled, (1 << kClusterBlocks) - 1, hw::Eviction::kFirst);
    }
    hw::wait(shared.filled, 0);
    hw::sync_cluster();
    const int neighbour = (rank + 1) % kClusterBlocks;
    if (lane < kRowFloats / 4) {
      const hw::SharedAddress row = hw::address_of(shared.rows[(rank + 2) % kClusterBlocks]);
      hw::store_global(params.seen + hw::block_index() * (kRowFloats / 4) + lane,
                       hw::load_shared_at(neighbour, row + lane * 16));
      hw::arrive_at(neighbour, shared.read);
    }
    hw::wait(shared.read, 0);
  }
};

// Lets the next kernel start before it writes anything.
struct NumberLate {
  using Params = float*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = kRowFloats;
  static constexpr const char* kName = "number_late";

  static TS_DEVICE void run(const Params& rows, SharedMemory& /*shared*/) {
    hw::let_next_kernel_start();
    const int index = hw::block_index() * kThreads + hw::thread_index();
    std::uint32_t busywork = index;
    for (int i = 0; i < 5000; ++i) busywork = scramble(busywork) | 1;
    hw::store_global(rows + index, static_cast<float>(index + (busywork == 0 ? 0 : 1)));
  }
};

void pass_rows() {
  constexpr int kBlocks = 2 * kClusterBlocks;
  auto* rows = allocate<float>(kBlocks * kRowFloats);
  auto* seen = allocate<hw::Vector<float, 4>>(kBlocks * kRowFloats / 4);
  const hw::TensorMap map = hw::make_tensor_map({.data = rows,
                                                 .element_bytes = 4,
                                                 .rank = 3,
                                                 .extents = {kRowFloats, kBlocks, 1},
                                                 .byte_strides = {0, kRowFloats * sizeof(float)},
                                                 .box = {kRowFloats, 1, 1}});
  hw::launch<NumberLate>(kBlocks, rows, nullptr);
  run<PassRows>({map, seen}, kBlocks, {.cluster_blocks = kClusterBlocks, .starts_early = true});
  for (int i = 0; i < kBlocks * kRowFloats; ++i) {
    const int block = i / kRowFloats;
    const int sender = block / kClusterBlocks * kClusterBlocks + (block + 2) % kClusterBlocks;
    expect_equal(seen[i / 4][i % 4], sender * kRowFloats + i % kRowFloats + 1, "element", i);
  }
}

// Each block tells all of its cluster a value, and shows what it was told.
template <class Value>
struct TellAll {
  using Params = Value*;
  struct SharedMemory {
    alignas(16) hw::Shared<Value> words[kClusterBlocks];
    hw::Barrier filled;
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "tell_all";

  static TS_HOST_DEVICE Value value_of(int number) {
    if constexpr (std::is_same_v<Value, int>) {
      return number;
    } else {
      const auto first = static_cast<float>(number);
      return {first, first + 0.25F, first + 0.5F, first + 0.75F};
    }
  }

  static TS_DEVICE void run(const Params& told, SharedMemory& shared) {
    const int lane = hw::lane_index();
    set_up(shared.filled);
    hw::sync_cluster();
    if (lane == 0) hw::arrive_expecting(shared.filled, sizeof(shared.words));
    if (lane < kClusterBlocks) {
      hw::store_shared_at(lane, hw::address_of(shared.words[hw::cluster_rank()]),
                          value_of(100 * hw::block_index() + lane), shared.filled);
      hw::wait(shared.filled, 0);
      hw::store_global(told + hw::block_index() * kClusterBlocks + lane,
                       hw::load_shared<Value>(hw::address_of(shared.words[lane])));
    }
    hw::sync_warp();
    hw::sync_cluster();
  }
};

template <class Value>
void tell_all() {
  constexpr int kBlocks = 2 * kClusterBlocks;
  auto* told = allocate<Value>(kBlocks * kClusterBlocks);
  run<TellAll<Value>>(told, kBlocks, {.cluster_blocks = kClusterBlocks});
  for (int i = 0; i < kBlocks * kClusterBlocks; ++i) {
    const int block = i / kClusterBlocks;
    const int sender = block / kClusterBlocks * kClusterBlocks + i % kClusterBlocks;
    const Value wanted = TellAll<Value>::value_of(100 * sender + block % kClusterBlocks);
    if constexpr (std::is_same_v<Value, int>) {
      expect_equal(told[i], wanted, "word", i);
    } else {
      for (int j = 0; j < 4; ++j) expect_equal(told[i][j], wanted[j], "element", 4 * i + j);
    }
  }
}

const Case kTellAll("clusters: remote stores", tell_all<int>);
const Case kTellAllQuads("clusters: remote stores of four floats", tell_all<hw::Vector<float, 4>>);
const Case kPassRows("clusters: multicast, remote reads and arrivals, after an early start",
                     pass_rows);

}  // namespace
}  // namespace tilesieve::conformance
