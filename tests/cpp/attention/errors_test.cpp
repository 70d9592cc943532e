// Bad arguments throw an Error that names them, and nothing is written.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "scenario.hpp"

namespace tilesieve::test {
namespace {

class Refusal : public testing::Test {
 protected:
  void TearDown() override {
    for (const char* name : {"out", "d_q", "d_k", "d_v"}) {
      EXPECT_TRUE(std::ranges::all_of(call_[name].read(), [](float x) { return std::isnan(x); }))
          << name << " was written";
    }
  }

  void expect_refused(const std::vector<std::string>& words,
                      Error::Kind kind = Error::Kind::kValue) {
    try {
      if (backward_) {
        attention_backward(tensors_, gradients_, options_, workspace_);
      } else {
        attention(tensors_, options_, workspace_);
      }
      ADD_FAILURE() << "the call was accepted";
    } catch (const Error& error) {
      const std::string message = error.what();
      EXPECT_EQ(error.kind(), kind) << message;
      for (const std::string& word : words) {
        EXPECT_NE(message.find(word), std::string::npos) << "no '" << word << "' in: " << message;
      }
    }
  }

  Call call_{{.q_len = 40, .kv_len = 50, .heads = 4, .kv_heads = 4}, Backend::kCpu};
  Guarded scratch_ = Guarded::of_bytes(1 << 20, Device::cpu());
  Workspace workspace_ = scratch_.workspace();
  AttentionTensors tensors_ = call_.tensors();
  AttentionGradients gradients_ = call_.gradients();
  AttentionOptions options_;
  bool backward_ = false;
};

TEST_F(Refusal, MixedDtypes) {
  tensors_.k.dtype = DType::kFloat16;
  expect_refused({"k", "float16", "bfloat16"}, Error::Kind::kType);
}

TEST_F(Refusal, MixedDevices) {
  tensors_.v.device = Device::cuda();
  expect_refused({"v", "cuda", "cpu"});
}

TEST_F(Refusal, NullData) {
  tensors_.q.data = nullptr;
  expect_refused({"q", "no memory"});
}

TEST_F(Refusal, HeadsThatDoNotDivide) {
  tensors_.k.shape[2] = tensors_.v.shape[2] = 3;
  expect_refused({"heads", "4", "3"});
}

TEST_F(Refusal, AHeadDimPast576) {
  tensors_.q.shape[3] = tensors_.k.shape[3] = 584;
  expect_refused({"584", "576"});
}

TEST_F(Refusal, AnOutputOfAnotherShape) {
  tensors_.out.shape[1] = 39;
  expect_refused({"out", "39", "40"});
}

TEST_F(Refusal, AMaskOfAnotherLength) {
  options_.mask = Mask::band(40, 64, 0);
  expect_refused({"mask", "64", "50"});
}

TEST_F(Refusal, BadOptions) {
  options_ = {.window = {.left = -1}};
  expect_refused({"window", "-1"});
  options_ = {.scale = INFINITY};
  expect_refused({"scale", "inf"});
  options_ = {.softcap = 0};
  expect_refused({"softcap", "0"});
}

TEST_F(Refusal, ABackEndForAnotherDevice) {
  options_.backend = Backend::kSm90;
  expect_refused({"sm90", "cpu"});
}

TEST_F(Refusal, AnUnknownInstructionSet) {
  setenv("TILESIEVE_CPU_ISA", "mmx", 1);
  expect_refused({"TILESIEVE_CPU_ISA", "mmx", "portable"});
  unsetenv("TILESIEVE_CPU_ISA");
}

TEST_F(Refusal, ABackwardPassWithoutLse) {
  backward_ = true;
  tensors_.lse.reset();
  expect_refused({"lse"});
}

TEST_F(Refusal, AGradientOfAnotherShape) {
  backward_ = true;
  gradients_.d_k.shape[1] = 49;
  expect_refused({"d_k", "49", "50"});
}

TEST_F(Refusal, DropoutWithoutASeed) {
  options_.dropout = 0.1;
  expect_refused({"dropout", "seed"});
}

TEST_F(Refusal, AMaxLogitOfAnotherShape) {
  tensors_.max_logit = tensors_.lse;
  expect_refused({"max_logit", "[4]", "40"});
}

TEST_F(Refusal, ABiasGradientThatDoesNotMatch) {
  backward_ = true;
  const Guarded bias(DType::kFloat32, {40, 50}, Device::cpu());
  gradients_.d_bias = tensors_.lse;
  expect_refused({"d_bias", "bias was not"});
  options_.bias = bias.view();
  expect_refused({"d_bias", "[40, 50]"});
}

TEST_F(Refusal, ASmallWorkspace) {
  backward_ = true;
  workspace_.bytes = 7;
  expect_refused({"workspace", "7",
                  std::to_string(attention_backward_workspace(tensors_, gradients_, options_))});
}

}  // namespace
}  // namespace tilesieve::test
