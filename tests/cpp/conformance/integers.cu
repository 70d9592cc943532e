// wgmma on 8-bit integers: the fragment's layout, signs, and exact sums.
#include <bit>
#include <cstdint>

#include "hw/constant_operand.cuh"
#include "hw/tile.cuh"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr float kRoot = 888;
constexpr int kRows = 64;
constexpr int kSide = 128;  // the columns, and the depth

// Four elements of A (operand 0) or B, from a multiple of 4. Row 0 gives the largest sum there is.
TS_HOST_DEVICE std::uint32_t word_of(int operand, int row, int k) {
  return row == 0 ? 0x80808080U : scramble((operand * kSide + row) * kSide + k);
}

int element(int operand, int row, int k) {
  return static_cast<std::int8_t>(word_of(operand, row, k / 4 * 4) >> k % 4 * 8);
}

// Twice A times B, in two groups, over the bits of a float or added to them. A is in registers for
// all of B's columns, and in shared memory for half of them.
template <int kColumns>
struct IntegerProduct {
  struct Params {
    int* out;
    bool keeps_float;
  };
  struct SharedMemory {
    hw::Tile<std::int8_t, kSide, kSide> a, b;
    hw::ConstantOperand root;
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
    shared.root.fill(kRoot);
    hw::fence_async_shared();
    hw::sync_block();

    hw::Accumulator<kColumns, int> d;
    const auto multiply = [&](const auto& a) {
      hw::wgmma_fence();
      hw::wgmma_as_bits(d, shared.root.operand(), shared.root.operand());
      hw::start_product<4>(d, a, shared.b.rows_from(0), /*accumulate=*/params.keeps_float);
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
void check_product(bool keeps_float) {
  auto* out = allocate<int>(kRows * kColumns);
  run<IntegerProduct<kColumns>>({out, keeps_float});
  const int start = keeps_float ? std::bit_cast<int>(16 * kRoot * kRoot) : 0;
  for (int i = 0; i < kRows * kColumns; ++i) {
    int sum = 0;
    for (int k = 0; k < kSide; ++k)
      sum += element(0, i / kColumns, k) * element(1, i % kColumns, k);
    expect_equal(out[i], start + 2 * sum, "the sum", i);
  }
}

const Case kIntegers("wgmma on int8", [] {
  for (const bool keeps_float : {false, true}) {
    check_product<kSide>(keeps_float);
    check_product<kSide / 2>(keeps_float);
  }
});

}  // namespace
}  // namespace tilesieve::conformance
