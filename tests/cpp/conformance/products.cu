// wgmma: its register layouts, every kind of descriptor, and the ones that hw::Tile makes.
#include <algorithm>
#include <cmath>
#include <string>

#include "core/float16.hpp"
#include "hw/tile.cuh"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

using hw::Major;

constexpr int kRows = 64;

// Element (row, k) of operand 0 (A) or 1 (B).
template <class Element>
TS_HOST_DEVICE Element element(int operand, int row, int k) {
  const std::uint32_t bits = scramble((operand * 1024 + row) * 1024 + k);
  return from_float<Element>(static_cast<float>(static_cast<std::int32_t>(bits)) * 0x1p-30F);
}

// Where the calling thread's element i of an accumulator lies in a row-major D.
TS_DEVICE int position_of(int i, int columns) {
  const int lane = hw::lane_index();
  const int row = 16 * (hw::thread_index() / 32) + lane / 4 + 8 * (i / 2 % 2);
  return row * columns + 8 * (i / 4) + 2 * (lane % 4) + i % 2;
}

template <int kColumns>
TS_DEVICE void finish_and_store(hw::Accumulator<kColumns>& d, float* out) {
  hw::wgmma_wait<0>();
  hw::pin(d);
  TS_UNROLL
  for (int i = 0; i < kColumns / 2; ++i) hw::store_global(out + position_of(i, kColumns), d[i]);
}

// The tensor cores truncate as they add: each step of 16 may lose 2^-22 of the terms' size.
template <class Element>
void expect_product(const float* d, int first_row, int columns, int depth, double start,
                    const std::string& name) {
  for (int i = 0; i < kRows * columns; ++i) {
    double sum = start;
    double size = std::abs(start);
    for (int k = 0; k < depth; ++k) {
      const double term = double{to_float(element<Element>(0, first_row + i / columns, k))} *
                          to_float(element<Element>(1, i % columns, k));
      sum += term;
      size += std::abs(term);
    }
    expect_near(d[i], sum, size * 0x1p-22 * (1 + depth / 16.0), name, i);
  }
}

// One wgmma on an image of shared memory and descriptors that the host made.
template <Major kMajor>
struct RawProduct {
  static constexpr int kColumns = 128;
  static constexpr int kOperandBytes = 16384;
  struct Params {
    const void* image;
    std::uint64_t layout;  // a descriptor without its start
    float* out;
  };
  struct SharedMemory {
    alignas(1024) hw::Shared<std::byte[kOperandBytes]> operands[2];
    hw::Barrier filled;
  };
  static constexpr int kThreads = 128;
  static constexpr const char* kName = "raw_product";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    set_up(shared.filled);
    if (hw::thread_index() == 0) {
      hw::arrive_expecting(shared.filled, 2 * kOperandBytes);
      hw::bulk_load(hw::address_of(shared.operands), params.image, 2 * kOperandBytes,
                    shared.filled);
    }
    hw::wait(shared.filled, 0);
    const auto operand = [&](int which) {
      return hw::SharedOperand<BFloat16, kMajor>{
          params.layout | hw::address_of(shared.operands[which]).offset / 16};
    };
    hw::Accumulator<kColumns> d;
    TS_UNROLL
    for (int i = 0; i < kColumns / 2; ++i)
      d[i] = hw::load_global(params.out + position_of(i, kColumns));
    hw::pin(d);
    hw::wgmma_fence();
    hw::wgmma(d, operand(0), operand(1), true);
    hw::wgmma_commit();
    finish_and_store(d, params.out);
  }
};

// PTX's canonical layouts, in bytes before the swizzle. A span of 16 means no swizzle.
int canonical_byte(Major major, int span, int leading, int stride, int row, int k) {
  if (major == Major::kK) {
    const int along = span == 16 ? k / 8 * leading + k % 8 * 2 : k * 2;
    return row / 8 * stride + row % 8 * span + along;
  }
  const int per_line = span / 2;
  const int across = span == 16 ? stride : leading;
  const int down = span == 16 ? leading : stride;
  return row / per_line * across + row % per_line * 2 + k / 8 * down + k % 8 * span;
}

template <Major kMajor>
void expect_raw_product(int span, int leading, int stride) {
  using Kernel = RawProduct<kMajor>;
  auto* image = allocate<BFloat16>(Kernel::kOperandBytes);
  for (int operand = 0; operand < 2; ++operand) {
    for (int i = 0; i < Kernel::kColumns * 16; ++i) {
      const int byte = canonical_byte(kMajor, span, leading, stride, i / 16, i % 16);
      image[(operand * Kernel::kOperandBytes + after_swizzle(byte, span)) / 2] =
          element<BFloat16>(operand, i / 16, i % 16);
    }
  }
  const std::uint64_t mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
  const auto field = [](int bytes) { return static_cast<std::uint64_t>(bytes / 16); };
  auto* out = allocate<float>(kRows * Kernel::kColumns);
  std::fill_n(out, kRows * Kernel::kColumns, 3.0F);
  run<Kernel>({image, mode << 62 | field(stride) << 32 | field(leading) << 16, out});
  expect_product<BFloat16>(out, 0, Kernel::kColumns, 16, 3.0, "span " + std::to_string(span));
}

const Case kKMajor("wgmma descriptors, K-major", [] {
  expect_raw_product<Major::kK>(16, 256, 640);
  expect_raw_product<Major::kK>(32, 16, 512);
  expect_raw_product<Major::kK>(64, 16, 1024);
  expect_raw_product<Major::kK>(128, 16, 1024);
});

const Case kMNMajor("wgmma descriptors, MN-major", [] {
  expect_raw_product<Major::kMN>(16, 256, 640);
  expect_raw_product<Major::kMN>(32, 1024, 512);
  expect_raw_product<Major::kMN>(64, 512, 4096);
  expect_raw_product<Major::kMN>(128, 4096, 2048);
});

// Rows 64 to 127 of A, times B. A is written through Tile::at or held in registers; B comes by TMA.
template <class Element, Major kMajorA, Major kMajorB, int kColumns, bool kFromRegisters = false>
struct TileProduct {
  static constexpr int kDepth = 128;
  static constexpr int kSteps = kDepth / 16;
  using TileA = hw::Tile<Element, 128, 128>;
  using TileB = std::conditional_t<kMajorB == Major::kK, hw::Tile<Element, kColumns, kDepth>,
                                   hw::Tile<Element, kDepth, round_up(kColumns, 64)>>;
  struct Params {
    hw::TensorMap b;
    float* out;
  };
  struct SharedMemory {
    TileA a;
    TileB b;
    hw::Barrier filled;
  };
  static constexpr int kThreads = 128;
  static constexpr const char* kName = "tile_product";

  template <Major kMajor, class Tile>
  static TS_DEVICE auto slices(const Tile& tile, int first) {
    if constexpr (kMajor == Major::kK) {
      return tile.rows_from(first);
    } else {
      return tile.columns_from(first);
    }
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    set_up(shared.filled);
    const int thread = hw::thread_index();
    if (thread == 0) {
      hw::arrive_expecting(shared.filled, TileB::kBytes);
      hw::load_tile(shared.b, params.b, hw::Coordinates<4>{}, shared.filled);
    }
    for (int k = 0; k < kDepth; ++k) {
      hw::store_shared(kMajorA == Major::kK ? shared.a.at(thread, k) : shared.a.at(k, thread),
                       element<Element>(0, thread, k));
    }
    hw::fence_async_shared();
    hw::sync_block();
    hw::wait(shared.filled, 0);

    hw::Accumulator<kColumns> d;
    hw::Array<hw::Fragment<Element>, kSteps> a;
    if constexpr (kFromRegisters) {
      TS_UNROLL
      for (int i = 0; i < 4 * kSteps; ++i) {
        const int row = kRows + thread / 32 * 16 + thread % 32 / 4 + 8 * (i % 2);
        const int k = 8 * (i / 2) + 2 * (thread % 4);
        a[i / 4][i % 4] = hw::pack<Element>(to_float(element<Element>(0, row, k)),
                                            to_float(element<Element>(0, row, k + 1)));
      }
      hw::pin(a);
      hw::start_product<kSteps>(d, a, slices<kMajorB>(shared.b, 0), false);
    } else {
      hw::start_product<kSteps>(d, slices<kMajorA>(shared.a, kRows), slices<kMajorB>(shared.b, 0),
                                false);
    }
    finish_and_store(d, params.out);
  }

  static void expect() {
    auto* b = allocate<Element>(TileB::kRows * TileB::kColumns);
    for (int i = 0; i < TileB::kRows * TileB::kColumns; ++i) {
      const int row = i / TileB::kColumns;
      const int column = i % TileB::kColumns;
      b[i] = kMajorB == Major::kK ? element<Element>(1, row, column)
                                  : element<Element>(1, column, row);
    }
    auto* out = allocate<float>(kRows * kColumns);
    conformance::run<TileProduct>({hw::make_tensor_map({b,
                                                        2,
                                                        4,
                                                        {TileB::kColumns, TileB::kRows, 1, 1},
                                                        {0, 2 * TileB::kColumns},
                                                        {TileB::kPanelColumns, TileB::kRows, 1, 1},
                                                        hw::Swizzle::k128Bytes}),
                                   out});
    expect_product<Element>(out, kRows, kColumns, kDepth, 0, "width " + std::to_string(kColumns));
  }
};

const Case kTiles("wgmma on tiles", [] {
  TileProduct<BFloat16, Major::kK, Major::kK, 8>::expect();
  TileProduct<Float16, Major::kK, Major::kK, 176>::expect();
  TileProduct<BFloat16, Major::kK, Major::kMN, 256>::expect();
  TileProduct<Float16, Major::kMN, Major::kK, 80>::expect();
  TileProduct<BFloat16, Major::kMN, Major::kMN, 96>::expect();
});

const Case kFragments("wgmma from registers", [] {
  TileProduct<BFloat16, Major::kK, Major::kMN, 128, true>::expect();
  TileProduct<Float16, Major::kK, Major::kK, 64, true>::expect();
});

}  // namespace
}  // namespace tilesieve::conformance
