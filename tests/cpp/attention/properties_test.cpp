// What holds exactly, bit for bit.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <future>
#include <span>

#include "attention/cpu/tile_math.hpp"
#include "scenario.hpp"

namespace tilesieve::test {
namespace {

constexpr int kChannels = 64;

// The rows `begin` to `end` of a tensor with one batch entry and head.
std::span<float> rows_of(std::vector<float>& values, int begin, int end) {
  return {values.begin() + begin * kChannels, values.begin() + end * kChannels};
}

void overwrite(Guarded& tensor, int begin, int end, float value) {
  std::vector<float> values = tensor.read();
  std::ranges::fill(rows_of(values, begin, end), value);
  tensor.write(values);
}

Scenario training_step() {
  return {.q_len = 600,
          .heads = 2,
          .kv_heads = 1,
          .mask = causal_documents({90, 500, 600}),
          .sinks = {0, 1}};
}

class Exactly : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override { skip_without(GetParam()); }
};

TEST_P(Exactly, HiddenKeysHaveNoEffect) {
  const IndexMask padding{
      true, [](int, int key) { return std::vector{key >= 50 && key < 150 ? 0 : 200}; }};
  for (const std::optional<double> softcap : {std::optional<double>(), std::optional(30.0)}) {
    Call call({.mask = padding, .softcap = softcap}, GetParam());
    const Results before = call.forward_and_backward();
    overwrite(call["k"], 50, 150, 3e38F);
    overwrite(call["v"], 50, 150, -3e38F);
    EXPECT_TRUE(call.forward_and_backward() == before);
  }
}

TEST_P(Exactly, ALossOnOneDocumentGivesTheOtherNoGradient) {
  Call call({.mask = causal_documents({70, 200})}, GetParam());
  overwrite(call["d_out"], 70, 200, 0);
  Results results = call.forward_and_backward();
  for (const char* name : {"d_q", "d_k", "d_v"}) {
    EXPECT_LT(std::ranges::count(rows_of(results[name], 0, 70), 0), 2 * kChannels) << name;
    EXPECT_EQ(std::ranges::count(rows_of(results[name], 70, 200), 0), 130 * kChannels) << name;
  }
}

TEST_P(Exactly, LseIsOptional) {
  Call call({.causal = true}, GetParam());
  const Results with_lse = call.forward();
  overwrite(call["out"], 0, 200, NAN);
  AttentionTensors tensors = call.tensors();
  tensors.lse.reset();
  const Guarded scratch =
      Guarded::of_bytes(attention_workspace(tensors, call.options), device_for(GetParam()));
  attention(tensors, call.options, scratch.workspace());
  EXPECT_TRUE(call["out"].read() == with_lse.at("out"));
}

TEST_P(Exactly, AnOverwrittenMaskReplacesItsPlans) {
  Call call({.mask = causal_documents({150, 200})}, GetParam());
  Call other({.mask = causal_documents({20, 200})}, GetParam());
  const Results expected = other.forward_and_backward();
  EXPECT_FALSE(call.forward_and_backward() == expected);
  call.options.mask->copy_from(*other.options.mask);
  EXPECT_TRUE(call.forward_and_backward() == expected);
}

TEST_P(Exactly, ThreadsThatShareANewMaskAgree) {
  const Scenario scenario{.mask = causal_documents({90, 200})};
  const Results expected = Call(scenario, GetParam()).forward_and_backward();
  const Mask mask = *Call(scenario, GetParam()).options.mask;
  std::vector<std::future<Results>> futures(3);
  for (auto& future : futures) {
    future = std::async(std::launch::async, [&] {
      Call call(scenario, GetParam());
      call.options.mask = mask;
      return call.forward_and_backward();
    });
  }
  for (auto& future : futures) EXPECT_TRUE(future.get() == expected);
}

TEST_P(Exactly, PackedSequencesAreDocuments) {
  const Device device = device_for(GetParam());
  const Guarded offsets = Guarded::of_ints({0, 70, 70, 200}, {4}, device);
  const PackedSequences sequences{offsets.view()};
  Call call({.heads = 2, .causal = true}, GetParam());
  AttentionTensors tensors = call.tensors();
  AttentionGradients gradients = call.gradients();
  for (TensorView* view : {&tensors.q, &tensors.k, &tensors.v, &tensors.out, &*tensors.lse,
                           &gradients.d_out, &gradients.d_q, &gradients.d_k, &gradients.d_v}) {
    --view->rank;
    std::shift_left(view->shape.begin(), view->shape.end(), 1);
    std::shift_left(view->strides.begin(), view->strides.end(), 1);
  }
  Guarded scratch = Guarded::of_bytes(
      std::max(attention_varlen_workspace(tensors, sequences, call.options),
               attention_varlen_backward_workspace(tensors, gradients, sequences, call.options)),
      device);
  attention_varlen(tensors, sequences, call.options, scratch.workspace());
  attention_varlen_backward(tensors, gradients, sequences, call.options, scratch.workspace());
  scratch.read_bytes();

  Call masked({.heads = 2, .mask = causal_documents({70, 200})}, GetParam());
  for (const auto& [name, values] : masked.forward_and_backward()) {
    EXPECT_TRUE(call[name].read() == values) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(, Exactly, testing::ValuesIn(kAllBackends),
                         [](const auto& test) { return std::string(backend_name(test.param)); });

TEST(Cpu, TheThreadCountChangesNoBit) {
  Call call(training_step(), Backend::kCpu);
  const int usual = omp_get_max_threads();
  omp_set_num_threads(1);
  const Results alone = call.forward_and_backward();
  for (const int threads : {2, 3, 16}) {
    omp_set_num_threads(threads);
    EXPECT_TRUE(call.forward_and_backward() == alone) << threads << " threads";
  }
  omp_set_num_threads(usual);
}

TEST(Cpu, Avx2GivesTheBitsOfTheWidestVectors) {
  if (attn::cpu::chosen_tile_math().name == std::string_view("portable")) {
    GTEST_SKIP() << "this processor has no AVX2";
  }
  Scenario scenario = training_step();
  scenario.dtype = DType::kFloat32;
  Call call(scenario, Backend::kCpu);
  const Results widest = call.forward_and_backward();
  setenv("TILESIEVE_CPU_ISA", "avx2", 1);
  EXPECT_TRUE(call.forward_and_backward() == widest);
  unsetenv("TILESIEVE_CPU_ISA");
}

TEST(Cpu, GradientsStayAccurateWhereOneKeyDominates) {
  for (int head_dim = 1; head_dim <= 256; ++head_dim) {
    SCOPED_TRACE(head_dim);
    Call call({.q_len = 5, .head_dim = head_dim, .value_dim = 7, .scale = 2}, Backend::kCpu);
    call.expect_accurate(call.forward_and_backward());
  }
}

TEST(Cpu, AScaleThatOverflowsTheLogitsPicksTheBestKey) {
  Call call({.dtype = DType::kFloat32, .causal = true, .scale = -1e38}, Backend::kCpu);
  const lab::AttentionCase attention = call.reference_case(false);
  const lab::Expectation expected = lab::expect(attention, lab::Sample::everything(attention));
  EXPECT_EQ(largest_error(call.forward().at("out"), expected.at("out").values), 0);
}

}  // namespace
}  // namespace tilesieve::test
