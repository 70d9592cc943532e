// The 8-bit modes through the C++ API, in guarded memory. tests/python has their hard inputs.
#include <cmath>
#include <tuple>

#include "scenario.hpp"

namespace tilesieve::test {
namespace {

class EightBit : public testing::TestWithParam<std::tuple<Backend, Precision>> {
 protected:
  void SetUp() override { skip_without(backend_); }

  const Backend backend_ = std::get<0>(GetParam());
  const Precision precision_ = std::get<1>(GetParam());
};

TEST_P(EightBit, StaysNearTheNativeResult) {
  Call call({.q_len = 300,
             .heads = 4,
             .kv_heads = 2,
             .head_dim = 72,
             .value_dim = 104,
             .mask = causal_documents({100, 300}),
             .gap = 8},
            backend_);
  const Results native = call.forward();
  call.options.precision = precision_;
  const Results rounded = call.forward();

  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t i = 0; i < native.at("out").size(); ++i) {
    squared_error += std::pow(rounded.at("out")[i] - native.at("out")[i], 2);
    squared_norm += std::pow(native.at("out")[i], 2);
  }
  const double limit = precision_ == Precision::kInt8 ? 0.015 : 0.04;
  EXPECT_LE(std::sqrt(squared_error / squared_norm), limit);
  EXPECT_GE(std::sqrt(squared_error / squared_norm), limit / 3);
  const std::vector<float>& lse = native.at("lse");
  EXPECT_LE(largest_error(rounded.at("lse"), {lse.begin(), lse.end()}), 0.05);
}

TEST_P(EightBit, NeedsLittleMoreWorkspaceThanAByteForEachElementOfKAndV) {
  constexpr int kKeys = 4096;
  constexpr int kDim = 128;
  Call call({.q_len = 1, .kv_len = kKeys, .heads = 8, .kv_heads = 1, .head_dim = kDim}, backend_);
  call.options.precision = precision_;
  const double copies = (precision_ == Precision::kInt8 ? 1.0 : 2.0) * kKeys * kDim;
  EXPECT_LE(attention_workspace(call.tensors(), call.options), 1.04 * copies);
}

TEST_P(EightBit, HasNoBackwardPass) {
  Call call({.q_len = 8}, backend_);
  call.options.precision = precision_;
  EXPECT_THROW(attention_backward_workspace(call.tensors(), call.gradients(), call.options), Error);
}

INSTANTIATE_TEST_SUITE_P(, EightBit,
                         testing::Combine(testing::Values(Backend::kCpu, Backend::kSim,
                                                          Backend::kSm90),
                                          testing::Values(Precision::kInt8, Precision::kInt8Fp8)),
                         [](const auto& each) {
                           return std::string(backend_name(std::get<0>(each.param))) + "_" +
                                  std::string(precision_name(std::get<1>(each.param)));
                         });

TEST(Precision, HasNames) {
  EXPECT_EQ(precision_from_name("int8_fp8"), Precision::kInt8Fp8);
  EXPECT_EQ(precision_name(Precision::kInt8), "int8");
  EXPECT_THROW(precision_from_name("fp8"), Error);
}

}  // namespace
}  // namespace tilesieve::test
