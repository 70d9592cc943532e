// Barriers, rings and flags, in the patterns that kernels use.
#include "hw/ring.cuh"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kGroup = hw::kWarpgroupSize;

// A loader feeds two warpgroups through a ring, and they take turns at a running value.
struct PingPong {
  static constexpr int kSteps = 11;
  static constexpr int kStages = 3;
  struct Params {
    const std::uint32_t* inputs;  // [kSteps, kGroup]
    std::uint32_t* outputs;       // [kGroup]
  };
  struct SharedMemory {
    alignas(16) hw::Shared<std::uint32_t> stages[kStages][kGroup];
    hw::Shared<std::uint32_t> running[kGroup];
    hw::Ring<kStages> ring;
  };
  static constexpr int kThreads = 3 * kGroup;
  static constexpr const char* kName = "ping_pong";

  static TS_DEVICE void load(const Params& params, SharedMemory& shared) {
    constexpr int kBytes = sizeof(shared.stages[0]);
    hw::RingWriter writer(shared.ring);
    for (int step = 0; step < kSteps; ++step) {
      const int stage = writer.acquire();
      hw::fence_async_shared();
      hw::bulk_load(hw::address_of(shared.stages[stage]), params.inputs + step * kGroup, kBytes,
                    writer.expect(kBytes));
    }
  }

  static TS_DEVICE void take_turns(const Params& params, SharedMemory& shared, int group) {
    const int thread = hw::thread_index() % kGroup;
    const hw::SharedAddress running = hw::address_of(shared.running[thread]);
    hw::RingReader reader(shared.ring);
    std::uint32_t value = 0;
    for (int step = 0; step < kSteps; ++step) {
      const auto input = hw::load_shared<std::uint32_t>(
          hw::address_of(shared.stages[reader.wait_filled()][thread]));
      reader.release_as_warp();
      if (step + group > 0) {
        hw::named_barrier_sync(1 + group, 2 * kGroup);
        value = hw::load_shared<std::uint32_t>(running);
      }
      value = value * (3 + 2 * group) + input;
      hw::store_shared(running, value);
      if (step + group < kSteps) hw::named_barrier_arrive(2 - group, 2 * kGroup);
    }
    if (group == 1) hw::store_global(params.outputs + thread, value);
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    if (hw::thread_index() == 0) {
      shared.ring.init(1, 2 * hw::kWarpsPerWarpgroup);
      hw::fence_barrier_init();
    }
    hw::sync_block();
    const int group = hw::warp_index() / hw::kWarpsPerWarpgroup;
    if (group == 2) {
      hw::shrink_registers<40>();
      if (hw::thread_index() == 2 * kGroup) load(params, shared);
    } else {
      hw::grow_registers<232>();
      take_turns(params, shared, group);
    }
  }
};

const Case kPingPong("a ring, named barriers and setmaxnreg", [] {
  auto* inputs = allocate<std::uint32_t>(PingPong::kSteps * kGroup);
  auto* outputs = allocate<std::uint32_t>(kGroup);
  for (int i = 0; i < PingPong::kSteps * kGroup; ++i) inputs[i] = scramble(i);
  run<PingPong>({inputs, outputs});
  for (int thread = 0; thread < kGroup; ++thread) {
    std::uint32_t value = 0;
    for (int step = 0; step < PingPong::kSteps; ++step) {
      const std::uint32_t input = inputs[step * kGroup + thread];
      value = (value * 3 + input) * 5 + input;
    }
    expect_equal(outputs[thread], value, "the running value", thread);
  }
});

// Of very different sizes, so that their sum depends on its order.
TS_HOST_DEVICE float term(int ticket, int lane) {
  const std::uint32_t bits = scramble(ticket * 32 + lane);
  return static_cast<float>(static_cast<std::int32_t>(bits) >> bits % 24);
}

// Blocks add into one vector in the order of their tickets.
struct OrderedSum {
  struct Params {
    int* tickets;
    int* turn;
    float* sums;
  };
  struct SharedMemory {
    alignas(16) hw::Shared<float> terms[32];
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "ordered_sum";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int lane = hw::lane_index();
    const int ticket = hw::shuffle(lane == 0 ? hw::atomic_add(params.tickets, 1) : 0, 0);
    hw::store_shared(hw::address_of(shared.terms[lane]), term(ticket, lane));
    hw::fence_async_shared();
    hw::sync_warp();
    if (!hw::elect_one()) return;
    hw::wait_until_equal(params.turn, ticket);
    hw::fence_async_global();
    if (ticket == 0) {
      hw::bulk_store(params.sums, hw::address_of(shared.terms), sizeof(shared.terms));
    } else {
      hw::bulk_add(params.sums, hw::address_of(shared.terms), sizeof(shared.terms));
    }
    hw::commit_stores();
    hw::wait_stores_done<0>();
    hw::store_release(params.turn, ticket + 1);
  }
};

const Case kOrderedSum("tickets, flags and bulk_add across blocks", [] {
  constexpr int kBlocks = 200;
  auto* counters = allocate<int>(2);
  auto* sums = allocate<float>(32);
  counters[0] = counters[1] = -1;
  hw::zero_async(counters, 2 * sizeof(int), nullptr);
  run<OrderedSum>({counters, counters + 1, sums}, kBlocks);
  expect_equal(counters[0], kBlocks, "tickets");
  for (int lane = 0; lane < 32; ++lane) {
    float sum = 0;
    for (int ticket = 0; ticket < kBlocks; ++ticket) sum += term(ticket, lane);
    expect_equal(sums[lane], sum, "the sum", lane);
  }
});

}  // namespace
}  // namespace tilesieve::conformance
