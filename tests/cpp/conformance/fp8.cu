// FP8: products in each pair of formats, and conversions.
#include <cmath>

#include "core/float8.hpp"
#include "hw/tile.cuh"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kRows = 64;
constexpr int kColumns = 16;
constexpr int kDepth = 128;

// The rows of A, then those of B.
template <class FormatA, class FormatB>
struct MultiplyBytes {
  struct Params {
    const std::uint8_t* operands;
    float* d;
  };
  struct SharedMemory {
    hw::Tile<std::uint8_t, kRows + kColumns, kDepth> tile;
  };
  static constexpr int kThreads = hw::kWarpgroupSize;
  static constexpr const char* kName = "multiply_bytes";

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    const int thread = hw::thread_index();
    for (int row = 0; row < kRows + kColumns; ++row) {
      hw::store_shared(shared.tile.at(row, thread),
                       hw::load_global(params.operands + row * kDepth + thread));
    }
    hw::fence_async_shared();
    hw::sync_block();
    hw::Accumulator<kColumns> d;
    hw::pin(d);
    hw::wgmma_fence();
    TS_UNROLL
    for (int slice = 0; slice < kDepth / hw::kWgmmaDepthBytes; ++slice) {
      hw::wgmma_fp8<FormatA, FormatB>(d, shared.tile.rows_from(0)[slice],
                                      shared.tile.rows_from(kRows)[slice], slice > 0);
    }
    hw::wgmma_commit();
    hw::wgmma_wait<0>();
    hw::pin(d);
    TS_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
      hw::store_global(params.d + row * kColumns + i / 4 * 8 + thread % 4 * 2 + i % 2, d[i]);
    }
  }
};

// Small integers, whose sums even the tensor cores' few bits hold exactly.
template <class FormatA, class FormatB>
void multiply_bytes() {
  const auto value = [](int row, int k) {
    return static_cast<int>(scramble(row * kDepth + k) % 7) - 3;
  };
  auto* operands = allocate<std::uint8_t>((kRows + kColumns) * kDepth);
  for (int i = 0; i < (kRows + kColumns) * kDepth; ++i) {
    const auto number = static_cast<float>(value(i / kDepth, i % kDepth));
    operands[i] =
        i / kDepth < kRows ? to_float8<FormatA>(number).bits : to_float8<FormatB>(number).bits;
  }
  auto* d = allocate<float>(kRows * kColumns);
  run<MultiplyBytes<FormatA, FormatB>>({operands, d});
  for (int i = 0; i < kRows * kColumns; ++i) {
    int sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += value(i / kColumns, k) * value(kRows + i % kColumns, k);
    expect_equal(d[i], sum, "D", i);
  }
}

// Converts each bf16 number and its negative.
template <class Format>
struct Narrow {
  using Params = std::uint16_t*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 256;
  static constexpr const char* kName = "narrow";

  static TS_DEVICE void run(const Params& pairs, SharedMemory& /*shared*/) {
    for (int bits = hw::thread_index(); bits < 0x8000; bits += kThreads) {
      const float value = hw::unpack<BFloat16>(bits)[0];
      hw::store_global(pairs + bits, hw::pack_fp8<Format>(value, -value));
    }
  }
};

// The expectation is a search for the nearest finite number, the even one of two.
template <class Format>
void narrow() {
  auto* pairs = allocate<std::uint16_t>(0x8000);
  run<Narrow<Format>>(pairs);
  const auto widen = [](int bits) { return to_float(Format{static_cast<std::uint8_t>(bits)}); };
  int below = 0;
  for (int bits = 0; bits < 0x8000; ++bits) {
    const float value = to_float(BFloat16{static_cast<std::uint16_t>(bits)});
    while (widen(below) < kLargestFloat8<Format> && widen(below + 1) <= value) ++below;
    const float middle = (widen(below) + widen(below + 1)) / 2;
    const bool up = widen(below) < kLargestFloat8<Format> &&
                    (value > middle || (value == middle && below % 2 == 1));
    const float nearest = std::isnan(value) ? value : widen(below + (up ? 1 : 0));
    expect_equal(widen(pairs[bits] & 0xFF), nearest, "low", bits);
    expect_equal(widen(pairs[bits] >> 8), -nearest, "high", bits);
  }
}

const Case kE4M3("fp8: e4m3 x e4m3", multiply_bytes<Float8E4M3, Float8E4M3>);
const Case kMixed("fp8: e4m3 x e5m2", multiply_bytes<Float8E4M3, Float8E5M2>);
const Case kReversed("fp8: e5m2 x e4m3", multiply_bytes<Float8E5M2, Float8E4M3>);
const Case kToE4M3("fp8: rounding to e4m3", narrow<Float8E4M3>);
const Case kToE5M2("fp8: rounding to e5m2", narrow<Float8E5M2>);

}  // namespace
}  // namespace tilesieve::conformance
