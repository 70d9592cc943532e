// What the lanes of a warp do together.
#include <algorithm>
#include <numeric>

#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

TS_HOST_DEVICE int value_of(int thread) { return static_cast<int>(scramble(thread) % 2001) - 1000; }

struct Collectives {
  struct Seen {
    int block, blocks, warp, lane, rotated, mirrored, least, most, sum, any, none, elected;
    std::uint32_t votes;
  };
  using Params = Seen*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 96;
  static constexpr const char* kName = "collectives";

  static TS_DEVICE void run(Params seen, SharedMemory& /*shared*/) {
    const int thread = hw::block_index() * kThreads + hw::thread_index();
    const int value = value_of(thread);
    hw::store_global(seen + thread,
                     Seen{hw::block_index(), hw::block_count(), hw::warp_index(), hw::lane_index(),
                          hw::shuffle(value, hw::lane_index() + 5), hw::shuffle_xor(value, 19),
                          hw::warp_min(value), hw::warp_max(value), hw::warp_sum(value),
                          hw::warp_any(hw::lane_index() == 7), hw::warp_any(value > 1000),
                          hw::elect_one(), hw::ballot(value > 0)});
  }
};

const Case kCollectives("shuffles, votes and reductions", [] {
  constexpr int kBlocks = 3;
  constexpr int kThreads = Collectives::kThreads;
  auto* seen = allocate<Collectives::Seen>(kBlocks * kThreads);
  run<Collectives>(seen, kBlocks);
  for (int thread = 0; thread < kBlocks * kThreads; ++thread) {
    const int lane = thread % 32;
    std::array<int, 32> values{};
    std::uint32_t votes = 0;
    for (int i = 0; i < 32; ++i) {
      values[i] = value_of(thread - lane + i);
      if (values[i] > 0) votes |= 1U << i;
    }
    const Collectives::Seen& got = seen[thread];
    const int block = thread / kThreads;
    const int warp = thread % kThreads / 32;
    expect_equal(got.block, block, "block_index", thread);
    expect_equal(got.blocks, kBlocks, "block_count", thread);
    expect_equal(got.warp, warp, "warp_index", thread);
    expect_equal(got.lane, lane, "lane_index", thread);
    expect_equal(got.rotated, values[(lane + 5) % 32], "shuffle", thread);
    expect_equal(got.mirrored, values[lane ^ 19], "shuffle_xor", thread);
    expect_equal(got.least, std::ranges::min(values), "warp_min", thread);
    expect_equal(got.most, std::ranges::max(values), "warp_max", thread);
    expect_equal(got.sum, std::accumulate(values.begin(), values.end(), 0), "warp_sum", thread);
    expect_equal(got.any, 1, "warp_any of one", thread);
    expect_equal(got.none, 0, "warp_any of none", thread);
    expect_equal(got.elected, lane == 0 ? 1 : 0, "elect_one", thread);
    expect_equal(got.votes, votes, "ballot", thread);
  }
});

// Lane l names row 7l % 32 of a 32 x 4 matrix of words.
TS_HOST_DEVICE int row_of(int lane) { return lane * 7 % 32; }

struct Matrices {
  using Row = hw::Vector<std::uint32_t, 4>;
  struct Params {
    hw::Array<std::uint32_t, 4>* loaded;
    Row* stored;
  };
  struct SharedMemory {
    hw::Shared<Row> source[32];
    hw::Shared<Row> target[32];
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "matrices";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int lane = hw::lane_index();
    const auto first = static_cast<std::uint32_t>(4 * lane);
    hw::store_shared(hw::address_of(shared.source[lane]),
                     Row{first, first + 1, first + 2, first + 3});
    hw::sync_warp();
    hw::store_global(params.loaded + lane,
                     hw::load_matrices(hw::address_of(shared.source[row_of(lane)])));
    hw::store_matrices(hw::address_of(shared.target[row_of(lane)]),
                       {first, first + 1, first + 2, first + 3});
    hw::sync_warp();
    hw::store_global(params.stored + lane,
                     hw::load_shared<Row>(hw::address_of(shared.target[lane])));
  }
};

const Case kMatrices("ldmatrix and stmatrix", [] {
  const Matrices::Params params{allocate<hw::Array<std::uint32_t, 4>>(32),
                                allocate<Matrices::Row>(32)};
  run<Matrices>(params);
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int row = row_of(8 * matrix + lane / 4);
      expect_equal(params.loaded[lane][matrix], 4 * row + lane % 4, "load_matrices", lane);
      expect_equal(params.stored[row][lane % 4], 4 * lane + matrix, "store_matrices", lane);
    }
  }
});

}  // namespace
}  // namespace tilesieve::conformance
