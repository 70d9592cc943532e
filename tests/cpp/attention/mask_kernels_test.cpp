// The kernels that build masks, run on the simulator, against the CPU's loops. The Python tests
// hold those loops to each mask's definition.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <tuple>
#include <vector>

#include "attention/api/backend_ops.hpp"

namespace tilesieve::mask {
namespace {

constexpr int kBatch = 2;

const Routines& simulated() { return attn::ops_of(Backend::kSim).masks; }

// Numbers runs of about `mean` tokens.
std::vector<std::int32_t> run_numbers(int count, int mean, std::mt19937& random) {
  std::vector<std::int32_t> numbers(count);
  std::int32_t number = 0;
  for (std::int32_t& token : numbers) {
    if (random() % mean == 0) number = (number + 1) % 3;
    token = number;
  }
  return numbers;
}

std::vector<HiddenRows> filled(const Routines& routines, const Rule& rule, int batch, int length) {
  std::vector<HiddenRows> rows(static_cast<std::size_t>(batch) * length, {{-1, -1}, {-1, -1}});
  std::vector<std::int64_t> scratch(fill_scratch_bytes(batch, length) / sizeof(std::int64_t), -7);
  routines.fill(rule, {rows.data(), batch, 1, length}, scratch.data(), nullptr);
  return rows;
}

void expect_agreement(const Rule& rule, int batch, int length) {
  const auto expected = filled(routines_for(Device::cpu()), rule, batch, length);
  const auto actual = filled(simulated(), rule, batch, length);
  for (std::size_t key = 0; key < expected.size(); ++key) {
    ASSERT_EQ(std::memcmp(&actual[key], &expected[key], sizeof(HiddenRows)), 0)
        << "rule " << rule.index() << ", key " << key;
  }
}

class MaskKernels : public testing::TestWithParam<std::tuple<int, int>> {};

TEST_P(MaskKernels, AgreeWithTheCpu) {
  const auto [length, mean] = GetParam();
  std::mt19937 random(length + mean);  // NOLINT(bugprone-random-generator-seed)
  const auto first = run_numbers(kBatch * length, mean, random);
  const auto second = run_numbers(kBatch * length, mean / 2, random);
  const Integers ids{.data = first.data(), .batch_stride = length, .key_stride = 1};
  const Integers other{.data = second.data(), .batch_stride = length, .key_stride = 1};
  const std::vector<Rule> rules{rule::Documents{ids, 0},        rule::Blockwise{ids},
                                rule::SharedPrefix{ids, other}, rule::PrefixLm{ids, other},
                                rule::Padding{other},           rule::GlobalWindow{3, {20, 4}}};
  for (const Rule& rule : rules) expect_agreement(rule, kBatch, length);
}

// Flags in every warp, in few warps, and in few chunks.
INSTANTIATE_TEST_SUITE_P(LengthsAndRuns, MaskKernels,
                         testing::Values(std::tuple(1, 2), std::tuple(1024, 4),
                                         std::tuple(1025, 200), std::tuple(4100, 2500)));

TEST(MaskKernel, FindsFlagsMoreThanAWarpOfChunksAway) {
  const int length = 34 * kChunkTokens;
  std::vector<std::int32_t> ids(length, 1);
  ids.front() = ids.back() = 0;
  expect_agreement(rule::Documents{{.data = ids.data(), .key_stride = 1}, 0}, 1, length);
}

TEST(MaskKernel, ExpandsToBooleans) {
  const std::vector<HiddenRows> rows{{{1, 2}, {0, 0}}, {{0, 0}, {0, 0}}, {{0, 0}, {2, kFar}}};
  std::array<bool, 9> visible{};
  simulated().expand({.q_len = 3, .kv_len = 3, .band = {.min_lag = 0}, .hidden = rows.data()},
                     visible.data(), nullptr);
  EXPECT_EQ(visible, (std::array{true, false, false, false, true, false, true, true, false}));
}

}  // namespace
}  // namespace tilesieve::mask
