// The FP8 kernels of both GPU back ends: on a card, and at smaller sizes on the simulator.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "core/views.hpp"
#include "gemm/api/product.hpp"
#include "gemm/cpu/elements.hpp"
#include "tune/products.hpp"
#include "tune/trial.hpp"

namespace tilesieve {
namespace {

using gemm::Summation;

// Whose kernels, and whether they are simulated.
class Fp8Kernels : public testing::TestWithParam<std::tuple<Backend, bool>> {
 protected:
  void SetUp() override {
    const auto [kernels, simulated] = GetParam();
    if (simulated) {
      setenv("TILESIEVE_SIM_KERNELS", std::string(backend_name(kernels)).c_str(), 1);
    } else {
      const std::vector<GpuInfo> cards = gpus();
      const int capability = cards.empty() ? 0 : cards[0].compute_capability;
      if (kernels == Backend::kSm90 ? capability != 90 : capability < gemm::kFp8Needs.sm80_from) {
        GTEST_SKIP() << "needs a GPU that runs FP8 on " << backend_name(kernels);
      }
      backend = kernels;
      device = Device::cuda(0);
    }
  }

  void TearDown() override { unsetenv("TILESIEVE_SIM_KERNELS"); }

  // The simulator runs each variant on one schedule.
  void check_candidates(const gemm::Problem& problem) const {
    const gemm::Engine& engine = gemm::engine_for(backend, device);
    const auto bench = tune::Bench::on(device);
    const tune::Trial trial(engine, problem, *bench);
    std::set<int> seen;
    for (const gemm::Candidate& candidate : engine.candidates(problem)) {
      if (!seen.insert(candidate.choice.variant).second && backend == Backend::kSim) continue;
      EXPECT_TRUE(trial.computes_correctly(candidate.choice)) << engine.name_of(candidate.choice);
    }
  }

  Backend backend = Backend::kSim;
  Device device;
};

TEST_P(Fp8Kernels, EveryCandidateComputesCorrectly) {
  for (const Summation summation : {Summation::kFast, Summation::kPrecise, Summation::kScaled}) {
    for (const std::string_view kind : {"plain", "gated", "e5m2", "grouped"}) {
      SCOPED_TRACE(testing::Message() << kind << ", summation " << static_cast<int>(summation));
      gemm::Problem problem{.m = 19, .n = 72, .k = 300};
      if (backend != Backend::kSim) problem = {.batch = 2, .m = 900, .n = 2696, .k = 2440};
      problem.grouped = kind == "grouped";
      if (problem.grouped) problem.batch = backend == Backend::kSim ? 2 : 5;
      problem.summation = summation;
      problem.gated = kind == "gated";
      problem.activation = problem.gated ? fp8::Activation::kSilu : fp8::Activation::kNone;
      problem.a.matrix.dtype = kind == "e5m2" ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
      problem.out.dtype = kind == "e5m2" ? DType::kFloat32 : DType::kBFloat16;
      check_candidates(problem);
    }
  }
}

struct Quantized {
  std::vector<std::uint8_t> values;
  std::vector<float> scales;
};

Quantized quantized_on(Backend backend, Device device, const std::vector<std::byte>& x, DType dtype,
                       std::int64_t rows, std::int64_t k, fp8::Scaling scaling) {
  using enum fp8::Scaling;
  const std::int64_t down =
      scaling == kTensor ? 1 : ceil_div<std::int64_t>(rows, scaling == kBlock ? 128 : 1);
  const std::int64_t across =
      scaling == kTensor || scaling == kRow ? 1 : ceil_div<std::int64_t>(k, 128);
  Quantized result{std::vector<std::uint8_t>(rows * k), std::vector<float>(down * across)};
  const auto bench = tune::Bench::on(device);
  std::byte* input = bench->allocate(x.size());
  std::byte* values = bench->allocate(result.values.size());
  std::byte* scales = bench->allocate(result.scales.size() * sizeof(float));
  bench->copy(input, x.data(), x.size());
  const fp8::QuantizeTensors tensors{
      TensorView::contiguous(input, dtype, device, {rows, k}),
      TensorView::contiguous(values, DType::kFloat8E4M3, device, {rows, k}),
      TensorView::contiguous(scales, DType::kFloat32, device, {down, across})};
  const fp8::QuantizeOptions options{.scaling = scaling, .backend = backend};
  const std::size_t bytes = fp8::quantize_workspace(tensors, options);
  fp8::quantize(tensors, options, {bench->allocate(bytes + 1), bytes}, bench->stream());
  bench->copy(result.values.data(), values, result.values.size());
  bench->copy(result.scales.data(), scales, result.scales.size() * sizeof(float));
  // A NaN's sign is not promised.
  std::ranges::replace(result.values, 0xFF, 0x7F);
  return result;
}

TEST_P(Fp8Kernels, TheQuantizerHasTheBitsOfTheCpu) {
  using enum fp8::Scaling;
  std::minstd_rand random(1);  // NOLINT(*-msc32-c, *-msc51-cpp, *-random-generator-seed)
  std::normal_distribution<float> gaussian;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [rows, k] : {std::pair{131, 264}, {9, 4104}, {2, 16392}, {130, 131}}) {
      std::vector<std::byte> x(static_cast<std::size_t>(rows) * k * size_of(dtype));
      for (int i = 0; i < rows * k; ++i) {
        const float extreme = i % 2 == 0 ? -INFINITY : NAN;
        gemm::cpu::store_element(x.data(), dtype, i, i % 1001 == 0 ? extreme : gaussian(random));
      }
      for (const fp8::Scaling scaling : {kTensor, kRow, kGroup, kBlock}) {
        SCOPED_TRACE(testing::Message()
                     << name_of(dtype) << ", K " << k << ", " << gemm::name_of(scaling));
        const Quantized got = quantized_on(backend, device, x, dtype, rows, k, scaling);
        const Quantized wanted = quantized_on(Backend::kCpu, {}, x, dtype, rows, k, scaling);
        EXPECT_EQ(got.scales, wanted.scales);
        EXPECT_EQ(got.values, wanted.values);
      }
    }
  }
}

// So few tokens are quantized by the product's own kernel on sm90, unless they are too long.
TEST_P(Fp8Kernels, ALayerHasTheBitsOfQuantizingFirst) {
  constexpr std::int64_t kChannels = 72;
  constexpr int kTooLong = 16400;  // even if eight blocks share a row
  const auto bench = tune::Bench::on(device);
  std::minstd_rand random(2);  // NOLINT(*-msc32-c, *-msc51-cpp, *-random-generator-seed)
  std::normal_distribution<float> gaussian;
  const auto tensor = [&](DType dtype, std::int64_t rows, std::int64_t columns, auto value_at) {
    std::vector<std::byte> bytes(rows * columns * size_of(dtype));
    for (int i = 0; i < rows * columns; ++i)
      gemm::cpu::store_element(bytes.data(), dtype, i, value_at(i));
    std::byte* data = bench->allocate(bytes.size());
    bench->copy(data, bytes.data(), bytes.size());
    return TensorView::contiguous(data, dtype, device, {rows, columns});
  };
  const auto download = [&](const TensorView& view) {
    std::vector<std::uint16_t> bits(element_count(view));
    bench->copy(bits.data(), view.data, bits.size() * size_of(view.dtype));
    return bits;
  };
  const auto constant = [](float value) { return [value](int /*i*/) { return value; }; };

  for (const auto& [m, k] :
       {std::pair{1, 8192}, {2, 272}, {3, 2704}, {4, 2048}, {4, 2064}, {3, 4112}, {4, kTooLong}}) {
    for (const bool given : {false, true}) {
      SCOPED_TRACE(testing::Message() << m << " x " << k << (given ? ", given scale" : ""));
      const DType dtype = m % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
      // The first row has an infinity, and the third is too small for the short division.
      const TensorView x = tensor(dtype, m, k, [&, k = k](int i) {
        const int row = i / k;
        return i == 200 ? INFINITY : gaussian(random) * (row == 2 ? 1e-30F : 1.0F + row);
      });
      const gemm::ProductTensors tensors{
          .a = tensor(DType::kFloat8E4M3, m, k, constant(NAN)),
          .scale_a = tensor(DType::kFloat32, given ? 1 : m, 1, constant(0.01F)),
          .b = {tensor(DType::kFloat8E4M3, kChannels, k,
                       [&](int /*i*/) { return gaussian(random); }),
                1.0F},
          .out = tensor(DType::kBFloat16, m, kChannels, constant(NAN))};
      const gemm::Product product = gemm::check_product(tensors, {.backend = backend});
      const fp8::QuantizeTensors quantized{x, tensors.a, tensors.scale_a};
      const fp8::QuantizeOptions options{.scale_is_given = given, .backend = backend};

      auto* const word = reinterpret_cast<std::uint64_t*>(bench->allocate(sizeof(std::uint64_t)));
      tune::run_layer(product, quantized, options, word, false, {}, bench->stream());
      const std::vector<std::uint16_t> got = download(tensors.out);
      std::uint8_t first_token = 0;
      bench->copy(&first_token, tensors.a.data, 1);
      const bool in_kernel = std::get<0>(GetParam()) == Backend::kSm90 && k != kTooLong;
      EXPECT_EQ((first_token & 0x7F) == 0x7F, in_kernel);

      fp8::quantize(quantized, options, {}, bench->stream());
      tune::run(product, false, {}, bench->stream());
      EXPECT_EQ(got, download(tensors.out));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Fp8Kernels,
                         testing::Combine(testing::Values(Backend::kSm90, Backend::kSm80),
                                          testing::Bool()),
                         [](const auto& test) {
                           return std::string(backend_name(std::get<0>(test.param))) +
                                  (std::get<1>(test.param) ? "_simulated" : "_gpu");
                         });

TEST(Fp8Cards, AdaAndLaterGetSm80AndAmpereAnError) {
  for (const int capability : {89, 100, 120}) {
    const GpuInfo card{Device::cuda(0), "a card", capability};
    EXPECT_EQ(choose_backend_for(Backend::kAuto, &card, gemm::kFp8Needs), Backend::kSm80);
  }
  const GpuInfo ampere{Device::cuda(0), "NVIDIA A100", 80};
  try {
    choose_backend_for(Backend::kAuto, &ampere, gemm::kFp8Needs);
    FAIL() << "Ampere has no FP8";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("8.9 or later, and this one is NVIDIA A100"),
              std::string::npos)
        << error.what();
  }
}

}  // namespace
}  // namespace tilesieve
