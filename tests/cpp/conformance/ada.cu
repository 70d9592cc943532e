// What came with compute capability 8.9: mma.sync on FP8. And the pairs' magnitudes, from 8.6.
#include <cmath>

#include "core/float8.hpp"
#include "suite.cuh"
#include "widening.cuh"

namespace tilesieve::conformance {
namespace {

constexpr int kSide = 16;
constexpr int kDepth = 32;

// D = 1 + A B^T. The rows of A come first, then those of B.
template <class FormatA, class FormatB>
struct WarpProduct {
  struct Params {
    const std::uint32_t* operands;
    float* d;
  };
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = hw::kWarpSize;
  static constexpr const char* kName = "fp8_warp_product";

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const int lane = hw::lane_index();
    const auto word = [&](int first_row, int half) {
      return hw::load_global(params.operands + (first_row + lane / 4) * kDepth / 4 + 4 * half +
                             lane % 4);
    };
    hw::Accumulator<kSide> d;
    TS_UNROLL
    for (int i = 0; i < d.kSize; ++i) d[i] = 1;
    hw::mma_fp8<FormatA, FormatB>(d, 0, {word(0, 0), word(8, 0), word(0, 1), word(8, 1)},
                                  {word(16, 0), word(16, 1), word(24, 0), word(24, 1)});
    TS_UNROLL
    for (int i = 0; i < d.kSize; ++i) {
      const int row = lane / 4 + i / 2 % 2 * 8;
      hw::store_global(params.d + row * kSide + i / 4 * 8 + lane % 4 * 2 + i % 2, d[i]);
    }
  }
};

// Small integers, whose sums even the tensor cores' few bits hold exactly.
template <class FormatA, class FormatB>
void warp_product() {
  const auto value = [](int index) { return static_cast<float>(scramble(index) % 7) - 3; };
  auto* words = allocate<std::uint32_t>(2 * kSide * kDepth / 4);
  auto* bytes = reinterpret_cast<std::uint8_t*>(words);
  for (int i = 0; i < kSide * kDepth; ++i) {
    bytes[i] = to_float8<FormatA>(value(i)).bits;
    bytes[kSide * kDepth + i] = to_float8<FormatB>(value(kSide * kDepth + i)).bits;
  }
  auto* d = allocate<float>(kSide * kSide);
  run<WarpProduct<FormatA, FormatB>>({words, d});
  for (int i = 0; i < kSide * kSide; ++i) {
    float sum = 1;
    for (int k = 0; k < kDepth; ++k) {
      sum += value(i / kSide * kDepth + k) * value((kSide + i % kSide) * kDepth + k);
    }
    expect_equal(d[i], sum, "D", i);
  }
}

// Each number meets a scrambled one, in both halves and in both orders.
TS_HOST_DEVICE std::uint32_t partner_of(std::uint32_t bits) { return bits * 40503 & 0xFFFF; }

template <class Element>
struct LargerMagnitudes {
  using Params = std::uint32_t*;
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 256;
  static constexpr const char* kName = "larger_magnitudes";

  static TS_DEVICE void run(const Params& pairs, SharedMemory& /*shared*/) {
    for (std::uint32_t a = hw::thread_index(); a < 0x10000; a += kThreads) {
      const std::uint32_t b = partner_of(a);
      hw::store_global(pairs + a, hw::larger_magnitudes<Element>(a | b << 16, b | a << 16));
    }
  }
};

template <class Element>
void larger_magnitudes() {
  auto* pairs = allocate<std::uint32_t>(0x10000);
  run<LargerMagnitudes<Element>>(pairs);
  const auto magnitude = [](std::uint32_t bits) {
    return std::abs(to_float(Element{static_cast<std::uint16_t>(bits)}));
  };
  for (int a = 0; a < 0x10000; ++a) {
    const float one = magnitude(a);
    const float other = magnitude(partner_of(a));
    const float larger = one > other || std::isnan(other) ? one : other;
    expect_equal(magnitude(pairs[a]), larger, "low", a);
    expect_equal(magnitude(pairs[a] >> 16), larger, "high", a);
  }
}

const Case kE4M3("mma.sync on e4m3 x e4m3", warp_product<Float8E4M3, Float8E4M3>);
const Case kMixed("mma.sync on e4m3 x e5m2", warp_product<Float8E4M3, Float8E5M2>);
const Case kReversed("mma.sync on e5m2 x e4m3", warp_product<Float8E5M2, Float8E4M3>);
const Case kBf16Magnitudes("larger magnitudes of bf16 pairs", larger_magnitudes<BFloat16>);
const Case kFp16Magnitudes("larger magnitudes of fp16 pairs", larger_magnitudes<Float16>);
const Case kWidening("e4m3 pairs as fp16", widen_e4m3<89>);

}  // namespace
}  // namespace tilesieve::conformance
