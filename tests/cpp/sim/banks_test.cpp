#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "snippet.hpp"

namespace tilesieve::hw::sim {
namespace {

using Instruction = std::function<void(SharedAddress)>;

template <int kWords>
void load_words(SharedAddress address) {
  load_shared<Vector<int, kWords>>(address);
}

template <int kWords>
void store_words(SharedAddress address) {
  store_shared(address, Vector<int, kWords>{});
}

BankTable banks_of(const Body& body) {
  Session session({.find_races = false, .count_banks = true});
  launch<Snippet<32>>(1, body, nullptr);
  return session.banks();
}

// The table was measured on an H200 with Nsight Compute: lane l is at byte l / sharing * stride.
TEST(Banks, TheModelGivesEveryMeasuredRow) {
  const std::map<std::string, Instruction> instructions = {
      {"ld.32", load_words<1>},
      {"ld.64", load_words<2>},
      {"ld.128", load_words<4>},
      {"st.32", store_words<1>},
      {"st.128", store_words<4>},
      {"ldmatrix.x4", [](SharedAddress row) { load_matrices(row); }},
      {"stmatrix.x4", [](SharedAddress row) { store_matrices(row, {}); }},
  };
  std::ifstream table(TILESIEVE_SOURCE_DIR "/tests/cpp/sim/bank_rules_h200.csv");
  std::string row;
  std::getline(table, row);
  int rows = 0;
  for (; std::getline(table, row); ++rows) {
    std::ranges::replace(row, ',', ' ');
    std::string name;
    int stride = 0;
    int sharing = 1;
    BankCost measured;
    std::istringstream(row) >> name >> stride >> sharing >> measured.wavefronts >>
        measured.conflicts;
    const BankTable banks = banks_of([&](Scratchpad& shared) {
      instructions.at(name)(shared.at(lane_index() / sharing * stride));
    });
    ASSERT_EQ(banks.size(), 1) << row;
    const auto& [line, cost] = *banks.begin();
    EXPECT_EQ(line.instruction, name);
    EXPECT_EQ(cost.instructions, 1) << row;
    EXPECT_EQ(cost.wavefronts, measured.wavefronts) << row;
    EXPECT_EQ(cost.conflicts, measured.conflicts) << row;
  }
  EXPECT_GE(rows, 32);
}

TEST(Banks, ALoopsIterationsAreSeparateInstructionsOfOneLine) {
  int expected_line = 0;
  const BankTable banks = banks_of([&](Scratchpad& shared) {
    for (int step = 0; step < 3 && lane_index() < 4; ++step) {
      expected_line = __LINE__ + 1;
      load_shared<int>(shared.at(128 * lane_index() + 4 * step));
    }
  });
  ASSERT_EQ(banks.size(), 1);
  const auto& [line, cost] = *banks.begin();
  EXPECT_EQ(line.file, "tests/cpp/sim/banks_test.cpp");
  EXPECT_EQ(line.line, expected_line);
  EXPECT_EQ(cost.instructions, 3);
  EXPECT_EQ(cost.wavefronts, 12);
  EXPECT_EQ(cost.conflicts, 9);
}

TEST(Banks, ATilesSwizzleSpreadsAColumn) {
  const BankTable banks =
      banks_of([](Scratchpad& shared) { load_matrices(shared.tile.at(lane_index(), 8)); });
  EXPECT_EQ(banks.begin()->second.wavefronts, 4);
}

}  // namespace
}  // namespace tilesieve::hw::sim
