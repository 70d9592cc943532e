// wgmma on 8-bit integers: the fragment's layout, signs, and exact sums.
#include <cstdint>

#include "hw/tile.cuh"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kRows = 64;
constexpr int kSide = 128;  // the columns, and the depth

// Four elements of A (operand 0) or B, from a multiple of 4. Row 0 gives the largest sum there is.
TS_HOST_DEVICE std::uint32_t word_of(int operand, int row, int k) {
  return row == 0 ? 0x80808080U : scramble((operand * kSide + row) * kSide + k);
}

int element(int operand, int row, int k) {
  return static_cast<std::int8_t>(word_of(operand, row, k / 4 * 4) >> k % 4 * 8);
}

// Twice A times B, in two groups. A is in registers for all of B's columns, and in shared memory
// for half of them.
template <int kColumns>
struct IntegerProduct {
  struct Params {
    int* out;
  };
  struct SharedMemory {
    hw::Tile<std::int8_t, kSide, kSide> a, b;
  };
  static constexpr int kThreads = 128;
  static constexpr const char* kName = "integer_product";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int thread = hw::thread_index();
    const int row = thread / 32 * 16 + thread % 32 / 4;
    for (int k = 0; k < kSide; k += 4) {
      hw::store_shared(shared.a.at(thread, k), word_of(0, thread, k));
      hw::store_shared(shared.b.at(thread, k), word_of(1, thread, k));
    }
    hw::fence_async_shared();
    hw::sync_block();

    hw::Accumulator<kColumns, int> d;
    const auto multiply = [&](const auto& a) {
      hw::start_product<4>(d, a, shared.b.rows_from(0), false);
      hw::start_product<4>(d, a, shared.b.rows_from(0), true);
      hw::wgmma_wait<0>();
    };
    if constexpr (kColumns == kSide) {
      hw::Array<hw::Fragment<std::int8_t>, 4> a;
      TS_UNROLL
      for (int i = 0; i < 16; ++i) {
        a[i / 4][i % 4] = word_of(0, row + i % 2 * 8, i / 2 * 16 + thread % 4 * 4);
      }
      hw::pin(a);
      multiply(a);
    } else {
      multiply(shared.a.rows_from(0));
    }
    hw::pin(d);
    TS_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
      hw::store_global(params.out + ((row + i / 2 % 2 * 8) * kColumns + column), d[i]);
    }
  }
};

template <int kColumns>
void check_product() {
  auto* out = allocate<int>(kRows * kColumns);
  run<IntegerProduct<kColumns>>({out});
  for (int i = 0; i < kRows * kColumns; ++i) {
    int sum = 0;
    for (int k = 0; k < kSide; ++k)
      sum += element(0, i / kColumns, k) * element(1, i % kColumns, k);
    expect_equal(out[i], 2 * sum, "the sum", i);
  }
}

const Case kIntegers("wgmma on int8", [] {
  check_product<kSide>();
  check_product<kSide / 2>();
});

}  // namespace
}  // namespace tilesieve::conformance
