// What the sm80 back end uses: cp.async, transposed ldmatrix, mma.sync and additions in L2.
#include "core/float16.hpp"
#include "suite.cuh"
#include "widening.cuh"

namespace tilesieve::conformance {
namespace {

using Words = hw::Vector<std::uint32_t, 4>;

// Two groups of copies. Each thread reads what another copied; every third source is missing.
struct AsyncCopies {
  static constexpr int kThreads = 64;
  struct Params {
    const Words* from;
    Words* to;
  };
  struct SharedMemory {
    hw::Shared<Words> groups[2][kThreads];
  };
  static constexpr const char* kName = "async_copies";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int thread = hw::thread_index();
    for (int group = 0; group < 2; ++group) {
      const int index = group * kThreads + thread;
      const hw::SharedAddress to = hw::address_of(shared.groups[group][thread]);
      hw::store_shared(to, Words{1, 2, 3, 4});
      hw::copy_async(to, index % 3 == 0 ? nullptr : params.from + index, index % 3 != 0);
      hw::commit_copies();
    }
    const auto pass_on = [&](int group) {
      const int other = kThreads - 1 - thread;
      hw::sync_block();
      hw::store_global(params.to + group * kThreads + other,
                       hw::load_shared<Words>(hw::address_of(shared.groups[group][other])));
    };
    hw::wait_copies<1>();
    pass_on(0);
    hw::wait_copies<0>();
    pass_on(1);
  }
};

const Case kAsyncCopies("cp.async, its groups and its zeros", [] {
  constexpr int kCount = 2 * AsyncCopies::kThreads;
  auto* from = allocate<Words>(kCount);
  auto* to = allocate<Words>(kCount);
  for (int i = 0; i < 4 * kCount; ++i) from[i / 4][i % 4] = scramble(i);
  run<AsyncCopies>({from, to});
  for (int i = 0; i < 4 * kCount; ++i) {
    expect_equal(to[i / 4][i % 4], i / 4 % 3 == 0 ? 0 : scramble(i), "copy_async", i);
  }
});

// D[16, 32] = 1 + A [B, B^T], from two 16 x 16 matrices that lie row by row.
template <class Element>
struct WarpProduct {
  struct Params {
    const Words* a;
    const Words* b;
    float* d;
  };
  struct SharedMemory {
    hw::Shared<Words> a[16][2];
    hw::Shared<Words> b[16][2];
  };
  static constexpr int kThreads = 32;
  static constexpr const char* kName = "warp_product";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int lane = hw::lane_index();
    hw::store_shared(hw::address_of(shared.a[lane / 2][lane % 2]),
                     hw::load_global(params.a + lane));
    hw::store_shared(hw::address_of(shared.b[lane / 2][lane % 2]),
                     hw::load_global(params.b + lane));
    hw::sync_warp();
    const auto words = hw::load_matrices(hw::address_of(shared.a[lane % 16][lane / 16]));
    const hw::Fragment<Element> a{{words[0], words[1], words[2], words[3]}};
    hw::Accumulator<32> d;
    TS_UNROLL
    for (int i = 0; i < d.kSize; ++i) d[i] = 1;
    hw::mma(d, 0, a, hw::load_transposed_matrices(hw::address_of(shared.b[lane % 16][lane / 16])));
    hw::mma(d, 16, a,
            hw::load_matrices(hw::address_of(shared.b[lane / 16 * 8 + lane % 8][lane / 8 % 2])));
    TS_UNROLL
    for (int i = 0; i < d.kSize; ++i) {
      const int row = lane / 4 + i / 2 % 2 * 8;
      hw::store_global(params.d + row * 32 + i / 4 * 8 + lane % 4 * 2 + i % 2, d[i]);
    }
  }
};

template <class Element>
void check_warp_product() {
  const auto value = [](int index) { return static_cast<float>(scramble(index) % 33) / 4 - 4; };
  auto* operands = allocate<Element>(512);
  for (int i = 0; i < 512; ++i) operands[i] = from_float<Element>(value(i));
  auto* d = allocate<float>(512);
  const auto* words = reinterpret_cast<const Words*>(operands);
  run<WarpProduct<Element>>({words, words + 32, d});
  for (int i = 0; i < 512; ++i) {
    const int column = i % 16;
    float wanted = 1;
    for (int k = 0; k < 16; ++k) {
      wanted +=
          value(i / 32 * 16 + k) * value(256 + (i % 32 < 16 ? k * 16 + column : column * 16 + k));
    }
    expect_equal(d[i], wanted, "mma", i);
  }
}

const Case kBf16Product("mma.sync on bf16, with B plain and transposed",
                        check_warp_product<BFloat16>);
const Case kFp16Product("mma.sync on fp16, with B plain and transposed",
                        check_warp_product<Float16>);

struct Additions {
  using Params = float*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 64;
  static constexpr const char* kName = "additions";

  static TS_DEVICE void run(Params sums, SharedMemory& /*shared*/) {
    hw::add_global(sums + hw::lane_index(), static_cast<float>(hw::thread_index()));
    hw::add_global(sums + hw::kWarpSize, 1e-40F);
  }
};

const Case kAdditions("additions in global memory", [] {
  auto* sums = allocate<float>(33);
  run<Additions>(sums, 3);
  for (int lane = 0; lane < 32; ++lane) expect_equal(sums[lane], 3 * (2 * lane + 32), "sum", lane);
  expect_equal(sums[32], 0, "sum of subnormals");
});
const Case kWidening("e4m3 pairs as fp16, without the instruction", widen_e4m3<80>);

}  // namespace
}  // namespace tilesieve::conformance
