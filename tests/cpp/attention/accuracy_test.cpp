// Every back end against the float64 reference.
#include <climits>
#include <cmath>
#include <cstdlib>
#include <tuple>

#include "attention/cpu/tile_math.hpp"
#include "scenario.hpp"

namespace tilesieve::test {
namespace {

using Indices = std::vector<std::int32_t>;

// Not random, but with no order that a tile could exploit.
int scatter(int slice, int key, int column, int range) {
  return static_cast<int>((key * 2654435761U + slice * 40503U + column * 7919U * key) >> 8) % range;
}

IndexMask hidden_rows(int begin, int end) {
  return {false, [=](int, int) { return Indices{begin, end, 0, 0}; }};
}

IndexMask scattered(int batch, int heads, int rows) {
  const auto indices = [rows](int slice, int key) {
    Indices values;
    for (int column = 0; column < 4; ++column) {
      values.push_back(scatter(slice, key, column, rows + 40) - 20);
    }
    return values;
  };
  return {false, indices, batch, heads};
}

std::vector<Scenario> scenarios() {
  const IndexMask eviction{true,
                           [](int, int key) { return Indices{key + 1 + scatter(0, key, 0, 200)}; }};
  const IndexMask two_documents{
      false, [](int, int key) { return key < 140 ? Indices{140, 0} : Indices{300, 140}; }};
  const IndexMask leading_keys_hidden{
      true, [](int, int key) { return Indices{0, key < 128 ? INT_MAX : INT_MIN}; }};
  // The first key tile is long, and the last rows' next live tile lies more than a warp away.
  const IndexMask global_tokens{true,
                                [](int, int key) { return Indices{key < 4 ? INT_MAX : key + 40}; }};
  return {
      {.name = "full", .batch = 2, .q_len = 256, .head_dim = 128},
      {.name = "causal", .q_len = 520, .head_dim = 128, .causal = true},
      {.name = "fp16", .heads = 2, .dtype = DType::kFloat16, .causal = true, .deviation = 3},
      {.name = "dims_192_128", .q_len = 300, .head_dim = 192, .value_dim = 128, .causal = true},
      {.name = "dims_256", .q_len = 270, .head_dim = 256, .causal = true},
      {.name = "dims_72", .heads = 2, .head_dim = 72},
      {.name = "dims_96", .q_len = 300, .head_dim = 96, .causal = true},
      {.name = "modified",
       .batch = 2,
       .q_len = 140,
       .kv_len = 171,
       .heads = 2,
       .kv_heads = 1,
       .causal = true,
       .bias = {1, 2, 140, 171},
       .alibi = true,
       .dropout = 0.2,
       .max_logit = true},
      {.name = "bias_of_keys", .batch = 2, .heads = 2, .bias = {2, 1, 1, 200}, .gap = 3},
      {.name = "seven_heads",
       .q_len = 300,
       .heads = 7,
       .kv_heads = 1,
       .head_dim = 80,
       .mask = causal_documents({3, 170, 300}),
       .sinks = {0, 1, 2, 3, 4, 5, 6}},
      {.name = "twelve_heads",
       .q_len = 150,
       .heads = 12,
       .kv_heads = 1,
       .mask = causal_documents({20, 150})},
      {.name = "thirty_two_heads",
       .q_len = 19,
       .kv_len = 400,
       .heads = 32,
       .kv_heads = 1,
       .causal = true},
      {.name = "dims_5_131", .q_len = 70, .heads = 2, .head_dim = 5, .value_dim = 131},
      {.name = "one_key", .q_len = 130, .kv_len = 1},
      {.name = "one_row", .q_len = 1, .kv_len = 127, .heads = 4, .kv_heads = 2},
      {.name = "more_rows_than_keys", .q_len = 300, .kv_len = 129, .causal = true},
      {.name = "more_keys_than_rows", .q_len = 2, .kv_len = 130, .causal = true},
      {.name = "no_keys", .q_len = 3, .kv_len = 0, .sinks = {0.5}, .through_lse = true},
      {.name = "no_rows", .q_len = 0, .kv_len = 3},
      {.name = "grouped", .batch = 2, .q_len = 140, .heads = 6, .kv_heads = 2, .causal = true},
      {.name = "window", .q_len = 500, .kv_len = 450, .window = {70, 9}},
      {.name = "softcap", .head_dim = 128, .causal = true, .softcap = 5, .deviation = 2},
      {.name = "softcap_192", .head_dim = 192, .value_dim = 128, .softcap = 5, .deviation = 2},
      {.name = "softcap_256", .head_dim = 256, .causal = true, .softcap = 5, .deviation = 2},
      {.name = "sinks", .heads = 3, .causal = true, .sinks = {2, -INFINITY, -1}},
      {.name = "through_lse", .batch = 2, .causal = true, .sinks = {1}, .through_lse = true},
      {.name = "zero_scale", .causal = true, .scale = 0},
      {.name = "tiny_scale", .causal = true, .scale = 1e-29},
      {.name = "vanishing_scale", .causal = true, .scale = 1e-36},
      {.name = "negative_scale", .causal = true, .scale = -0.2, .softcap = 20},
      {.name = "large_scale", .causal = true, .scale = 4},
      {.name = "aligned_gaps", .batch = 2, .q_len = 130, .heads = 2, .causal = true, .gap = 8},
      {.name = "odd_gaps", .batch = 2, .q_len = 130, .heads = 2, .causal = true, .gap = 3},
      {.name = "documents",
       .q_len = 700,
       .head_dim = 128,
       .mask = causal_documents({3, 128, 129, 450, 700})},
      {.name = "open_documents", .q_len = 300, .mask = two_documents, .window = {100, 50}},
      {.name = "documents_192",
       .q_len = 400,
       .head_dim = 192,
       .value_dim = 128,
       .mask = causal_documents({3, 128, 129, 400})},
      {.name = "documents_256",
       .q_len = 300,
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 256,
       .mask = causal_documents({3, 64, 65, 300})},
      {.name = "global_tokens", .q_len = 1100, .heads = 3, .mask = global_tokens},
      {.name = "global_tokens_far_ahead", .q_len = 4400, .mask = global_tokens},
      {.name = "eviction", .q_len = 400, .mask = eviction},
      {.name = "mask_for_each_head",
       .batch = 2,
       .heads = 4,
       .kv_heads = 2,
       .mask = scattered(2, 4, 200)},
      {.name = "mask_for_each_group", .heads = 4, .kv_heads = 2, .mask = scattered(1, 2, 200)},
      {.name = "all_hidden",
       .heads = 2,
       .mask = hidden_rows(0, INT_MAX),
       .sinks = {0.5, -INFINITY},
       .through_lse = true},
      {.name = "middle_rows_hidden", .q_len = 520, .kv_len = 260, .mask = hidden_rows(128, 390)},
      {.name = "leading_keys_hidden", .q_len = 300, .mask = leading_keys_hidden},
  };
}

class Accuracy : public testing::TestWithParam<std::tuple<Backend, Scenario>> {
 protected:
  void SetUp() override { skip_without(std::get<Backend>(GetParam())); }
};

TEST_P(Accuracy, ForwardAndBackward) {
  Call call(std::get<Scenario>(GetParam()), std::get<Backend>(GetParam()));
  call.expect_accurate(call.forward_and_backward());
}

INSTANTIATE_TEST_SUITE_P(, Accuracy,
                         testing::Combine(testing::ValuesIn(kAllBackends),
                                          testing::ValuesIn(scenarios())),
                         [](const auto& test) {
                           return std::string(backend_name(std::get<Backend>(test.param))) + "_" +
                                  std::get<Scenario>(test.param).name;
                         });

class InstructionSet : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    setenv("TILESIEVE_CPU_ISA", GetParam().c_str(), 1);
    try {
      ASSERT_EQ(attn::cpu::chosen_tile_math().name, GetParam());
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
  void TearDown() override { unsetenv("TILESIEVE_CPU_ISA"); }
};

// fp32 leaves the least room for error. The 16-bit types differ only in their conversions.
TEST_P(InstructionSet, IsAccurate) {
  for (Scenario scenario : scenarios()) {
    SCOPED_TRACE(scenario.name);
    if (scenario.dtype == DType::kBFloat16 && scenario.gap == 0) scenario.dtype = DType::kFloat32;
    Call call(scenario, Backend::kCpu);
    call.expect_accurate(call.forward_and_backward());
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, InstructionSet, testing::Values("portable", "avx2", "avx512"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace tilesieve::test
