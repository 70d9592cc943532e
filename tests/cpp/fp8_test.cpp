// What only C++ reaches: strided outputs, workspaces, and a tuner that meets a broken variant.
#include "tilesieve/fp8.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "core/float8.hpp"
#include "gemm/api/product.hpp"
#include "tune/tuner.hpp"

namespace tilesieve {
namespace {

constexpr std::int64_t kM = 3;
constexpr std::int64_t kN = 5;
constexpr std::int64_t kK = 7;  // rows that TMA cannot read

struct SmallProduct {
  std::vector<Float8E4M3> a = filled(kM);
  std::vector<Float8E4M3> b = filled(kN);
  std::vector<float> out = std::vector<float>(2 * kM * kN, -1);

  // Row r holds r + 1.
  static std::vector<Float8E4M3> filled(int rows) {
    std::vector<Float8E4M3> values(rows * kK);
    for (int i = 0; i < rows * kK; ++i) {
      const int row = i / static_cast<int>(kK);
      values[i] = to_float8<Float8E4M3>(static_cast<float>(row + 1));
    }
    return values;
  }

  [[nodiscard]] fp8::MatmulTensors tensors() const {
    return {.a = TensorView::contiguous(a.data(), DType::kFloat8E4M3, {}, {kM, kK}),
            .b = TensorView::contiguous(b.data(), DType::kFloat8E4M3, {}, {kN, kK}),
            .out = TensorView::contiguous(out.data(), DType::kFloat32, {}, {kM, kN}),
            .scale_a = 0.5F};
  }
};

TEST(Fp8, WritesATransposedOutputWithGapsAndNothingElse) {
  for (const Backend backend : {Backend::kCpu, Backend::kSim}) {
    const SmallProduct product;
    fp8::MatmulTensors tensors = product.tensors();
    tensors.out.strides = {2, 2 * kM};
    std::vector<std::byte> workspace(fp8::matmul_workspace(tensors, {.backend = backend}));
    fp8::matmul(tensors, {.backend = backend}, {workspace.data(), workspace.size()});
    for (int m = 0; m < kM; ++m) {
      for (int n = 0; n < kN; ++n) {
        EXPECT_EQ(product.out[2 * (n * kM + m)], 0.5F * kK * (m + 1) * (n + 1));
        EXPECT_EQ(product.out[2 * (n * kM + m) + 1], -1);
      }
    }
  }
}

TEST(Fp8, NeedsAWorkspaceOnlyForCopiesAndRefusesASmallOne) {
  const SmallProduct product;
  const fp8::MatmulOptions options{.backend = Backend::kSim};
  EXPECT_EQ(fp8::matmul_workspace(product.tensors(), options), (kM + kN) * 16);
  EXPECT_THROW(fp8::matmul(product.tensors(), options, {}), Error);
  EXPECT_EQ(product.out[0], -1);

  const auto unallocated = [](DType dtype) {
    return TensorView::contiguous(nullptr, dtype, {}, {2048, 2048});
  };
  const fp8::MatmulTensors large{unallocated(DType::kFloat8E4M3), unallocated(DType::kFloat8E4M3),
                                 unallocated(DType::kBFloat16)};
  EXPECT_EQ(fp8::matmul_workspace(large, options), 0);
  EXPECT_THROW(fp8::matmul(large, options, {}), Error);
}

TEST(Fp8, AGroupedProductClearsTheRowsThatNoExpertOwns) {
  SmallProduct product;
  const fp8::MatmulTensors dense = product.tensors();
  const std::vector<std::int32_t> ends{0, 1, 1, 2, 2};
  const TensorView experts =
      TensorView::contiguous(product.b.data(), DType::kFloat8E4M3, {}, {kN, 1, kK});
  const TensorView offsets = TensorView::contiguous(ends.data(), DType::kInt32, {}, {kN});
  const TensorView out = TensorView::contiguous(product.out.data(), DType::kFloat32, {}, {kM, 1});
  for (const Backend backend : {Backend::kCpu, Backend::kSim}) {
    const fp8::MatmulOptions options{.backend = backend};
    const auto results = [&](const auto& tensors, auto workspace_for, auto multiply) {
      std::vector<std::byte> scratch(workspace_for(tensors, options));
      product.out[2] = -1;
      multiply(tensors, options, {scratch.data(), scratch.size()}, nullptr);
      return std::vector<float>(product.out.begin(), product.out.begin() + kM);
    };
    EXPECT_EQ(results(fp8::GroupedMatmulTensors{dense.a, experts, offsets, out},
                      fp8::grouped_matmul_workspace, fp8::grouped_matmul),
              (std::vector<float>{2 * kK, 8 * kK, 0}));
    EXPECT_EQ(results(fp8::GroupedGatedMatmulTensors{dense.a, experts, experts, offsets, out},
                      fp8::grouped_gated_matmul_workspace, fp8::grouped_gated_matmul),
              (std::vector<float>{4 * kK * kK, 64 * kK * kK, 0}));
  }
}

// The cpu engine, but variant 0 is slow, 1 skips the last column, and 2 the end of K.
class FaultyEngine final : public gemm::Engine {
 public:
  [[nodiscard]] std::string device_name() const override { return "faulty"; }
  [[nodiscard]] int kernel_version() const override { return 1; }
  [[nodiscard]] std::vector<gemm::Candidate> candidates(const gemm::Problem&) const override {
    return {{{0}, 1000}, {{1}, 1000}, {{2}, 1000}};
  }
  [[nodiscard]] std::string name_of(const gemm::Choice& choice) const override {
    return std::to_string(choice.variant);
  }
  [[nodiscard]] std::size_t workspace_bytes(const gemm::Problem&) const override { return 0; }
  void quantize(const gemm::Quantization&, Stream) const override {}

  void multiply(const gemm::Problem& problem, const gemm::Choice& choice, void* workspace,
                Stream stream) const override {
    if (choice.variant == 0) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    gemm::Problem run = problem;
    run.n -= choice.variant == 1 ? 1 : 0;
    run.k -= choice.variant == 2 ? 1 : 0;
    gemm::cpu_engine().multiply(run, {}, workspace, stream);
  }
};

TEST(Tuner, AFasterVariantWithAWrongResultDoesNotWin) {
  std::vector<std::string> warnings;
  fp8::set_warning_handler([&](const std::string& text) { warnings.push_back(text); });
  gemm::Problem problem{.m = 16, .n = 16, .k = 256};
  problem.out.dtype = DType::kBFloat16;
  const tune::Entry entry = tune::search(FaultyEngine(), problem, Device::cpu());
  fp8::set_warning_handler({});
  EXPECT_EQ(entry.variant, "0");
  EXPECT_EQ(warnings.size(), 2);
}

}  // namespace
}  // namespace tilesieve
