// The special functions, within the errors that the seam documents, and the exact conversions.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "hw/host_or_device.hpp"
#include "suite.cuh"

namespace tilesieve::conformance {
namespace {

struct Arithmetic {
  struct Results {
    float exp2, log2, tanh, reciprocal, fma, max;
    hw::Array<float, 2> bfloat16, float16;
    std::uint32_t packed, permuted, ones;
    int lowest_bit, bits, max_of_three, zero;
    float set;
  };
  struct Params {
    const float* inputs;
    Results* results;
  };
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kThreads = 128;
  static constexpr const char* kName = "arithmetic";

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    const int index = hw::block_index() * kThreads + hw::thread_index();
    const float x = hw::load_constant(params.inputs + index);
    const std::uint32_t word = scramble(index);
    float set = x;
    hw::set_to_sum_if(word & 4, set, x, 3);
    hw::store_global(
        params.results + index,
        Results{hw::exp2(x), hw::log2(x), hw::tanh(x), hw::reciprocal(x), hw::fma(x, x, -1.0F),
                hw::max(x, 0.5F), hw::unpack<BFloat16>(hw::pack<BFloat16>(x, -x)),
                hw::unpack<Float16>(hw::pack<Float16>(x, -x)), hw::pack<BFloat16>(1.0F, 2.0F),
                hw::permute_bytes(0x33221100, 0x77665544, word & 0x7777), hw::ones_from(index % 40),
                hw::lowest_bit(word | 1U << 20), hw::count_bits(word),
                hw::max_of_three(static_cast<int>(word), index, 1000 - index),
                hw::zero_after(hw::exp2(x)), set});
  }
};

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double flushed(double x) { return std::abs(x) < 0x1p-126 ? std::copysign(0.0, x) : x; }

// To the nearest number with this many significant bits and these exponents, ties to even.
double rounded(double x, int bits, int least_exponent, int greatest_exponent) {
  if (!std::isfinite(x) || x == 0) return x;
  const double step = std::ldexp(1.0, std::max(std::ilogb(x), least_exponent) - bits + 1);
  const double result = std::nearbyint(x / step) * step;
  return std::abs(result) >= std::ldexp(2.0, greatest_exponent) ? x * kInfinity : result;
}

std::vector<float> inputs(int count) {
  std::vector<float> values = {0.0F,       -0.0F,     1.0F,       INFINITY,    -INFINITY,
                               NAN,        0x1p-130F, -0x1p-130F, -127.0F,     -126.0F,
                               65519.0F,   65520.0F,  0x1.01p0F,  0x1.03p0F,   0x1.002p0F,
                               0x1.006p0F, 0x1p-25F,  0x3p-25F,   0x1.ffp127F, -1000.0F};
  while (std::ssize(values) < count) {
    const std::uint32_t bits = scramble(values.size());
    const float fraction = static_cast<float>(static_cast<std::int32_t>(bits)) * 0x1p-31F;
    values.push_back(std::ldexp(fraction, 6 - static_cast<int>(bits % 25)));
  }
  return values;
}

void expect_functions(const Arithmetic::Results& got, float input, int i) {
  const auto relative = [&](float value, double wanted, double error, const char* name) {
    expect_near(value, wanted, std::abs(wanted) * error, name, i);
  };
  const double x = input;
  const double power = std::exp2(x);
  const double logarithm = std::log2(flushed(x));
  relative(got.exp2, power >= 0x1p128 ? kInfinity : flushed(power), 0x1p-22, "exp2");
  expect_near(got.log2, logarithm, std::max(1.0, std::abs(logarithm)) * 0x1p-22, "log2", i);
  relative(got.tanh, std::tanh(x), 0x1p-11, "tanh");
  relative(got.reciprocal, flushed(1 / flushed(x)), 0x1p-23, "reciprocal");
  expect_equal(got.fma, std::fma(input, input, -1.0F), "fma", i);
  expect_equal(got.max, std::fmax(x, 0.5), "max", i);
  expect_equal(got.zero, 0, "zero_after", i);
  expect_equal(got.set, (scramble(i) & 4) != 0 ? input + 3 : input, "set_to_sum_if", i);
  for (int half = 0; half < 2; ++half) {
    const double value = half == 0 ? x : -x;
    expect_equal(got.bfloat16[half], rounded(value, 8, -126, 127), "bf16", i);
    expect_equal(got.float16[half], rounded(value, 11, -14, 15), "fp16", i);
  }
}

void expect_bits(const Arithmetic::Results& got, int i) {
  const std::uint32_t word = scramble(i);
  std::uint32_t permuted = 0;
  for (int byte = 0; byte < 4; ++byte) permuted |= (word >> 4 * byte & 7) * 0x11 << 8 * byte;
  expect_equal(got.packed, 0x40003f80, "pack's order", i);
  expect_equal(got.permuted, permuted, "permute_bytes", i);
  expect_equal(got.ones, static_cast<std::uint32_t>(~std::uint64_t{0} << i % 40), "ones_from", i);
  expect_equal(got.lowest_bit, std::countr_zero(word | 1U << 20), "lowest_bit", i);
  expect_equal(got.bits, std::popcount(word), "count_bits", i);
  expect_equal(got.max_of_three, std::max({static_cast<int>(word), i, 1000 - i}), "max_of_three",
               i);
}

const Case kArithmetic("special functions and conversions", [] {
  constexpr int kBlocks = 16;
  constexpr int kCount = kBlocks * Arithmetic::kThreads;
  auto* values = allocate<float>(kCount);
  std::ranges::copy(inputs(kCount), values);
  auto* results = allocate<Arithmetic::Results>(kCount);
  run<Arithmetic>({values, results}, kBlocks);
  for (int i = 0; i < kCount; ++i) {
    expect_functions(results[i], values[i], i);
    expect_bits(results[i], i);
  }
});

}  // namespace
}  // namespace tilesieve::conformance
