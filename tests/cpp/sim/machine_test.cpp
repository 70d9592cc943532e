// Schedules, poison and host threads.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <future>
#include <set>
#include <vector>

#include "snippet.hpp"

namespace tilesieve::hw::sim {
namespace {

// The order in which eight warps of two blocks draw tickets.
std::vector<int> order_of_tickets(std::uint64_t seed) {
  const Session session({.seed = seed});
  std::vector<int> order(8);
  int counter = 0;
  const Body draw = [&](Scratchpad& /*shared*/) {
    if (elect_one()) order.at(atomic_add(&counter, 1)) = 4 * block_index() + warp_index();
  };
  launch<Snippet<128>>(2, draw, nullptr);
  return order;
}

TEST(Machine, ASeedFixesTheSchedule) {
  std::set<std::vector<int>> orders;
  for (int seed = 0; seed < 6; ++seed) {
    EXPECT_EQ(order_of_tickets(seed), order_of_tickets(seed));
    orders.insert(order_of_tickets(seed));
  }
  EXPECT_EQ(orders.size(), 6);
}

// What an unchecked thread finds in a stage a few turns after the load was issued.
float glimpse_of_a_load(std::uint64_t seed) {
  const Session session({.seed = seed, .find_races = false});
  alignas(16) const std::array<float, 4> source = {7, 7, 7, 7};
  float seen = 0;
  const Body glimpse = [&](Scratchpad& shared) {
    if (elect_one()) bulk_load(shared.at(0), source.data(), 16, RingWriter(shared.ring).expect(16));
    for (int turn = 0; turn < 8; ++turn) sync_warp();
    seen = load_shared<float>(shared.at(0));
    sync_warp();
    RingReader(shared.ring).wait_filled();
  };
  launch<Snippet<32>>(1, glimpse, nullptr);
  return seen;
}

TEST(Machine, CopiesLandEarlyLateOrInBetween) {
  EXPECT_EQ(glimpse_of_a_load(0), 7);
  EXPECT_TRUE(std::isnan(glimpse_of_a_load(1)));
  std::set<bool> landed;
  for (int seed = 2; seed < 60; seed += 3) landed.insert(glimpse_of_a_load(seed) == 7);
  EXPECT_EQ(landed.size(), 2);
}

TEST(Machine, HostThreadsDoNotMeet) {
  std::vector<std::future<std::vector<int>>> orders(4);
  for (int seed = 0; seed < 4; ++seed) {
    orders[seed] = std::async(std::launch::async, [seed] {
      for (int i = 0; i < 10; ++i) {
        EXPECT_TRUE(fault_of<64>([](Scratchpad& shared) { wait(shared.barrier, 0); }));
      }
      return order_of_tickets(seed);
    });
  }
  for (int seed = 0; seed < 4; ++seed) EXPECT_EQ(orders[seed].get(), order_of_tickets(seed));
}

TEST(Machine, AnOutputMustBeWrittenToItsEnd) {
  Session session;
  std::array<float, 33> output{};
  session.declare("output", output.data(), sizeof(output), Contents::kUnwritten);
  const auto write_from = [&](int first) {
    return fault_of<32>(
        [&](Scratchpad& /*shared*/) { store_global(&output.at(first + lane_index()), 1.0F); });
  };
  ASSERT_FALSE(write_from(0));
  EXPECT_TRUE(std::isnan(output.back()));
  EXPECT_THROW(session.require_written(output.data()), Fault);
  ASSERT_FALSE(write_from(1));
  EXPECT_NO_THROW(session.require_written(output.data()));
}

TEST(Machine, TheEnvironmentSetsTheDefaults) {
  const auto with = [](const char* name, const char* value, const auto& action) {
    setenv(name, value, 1);
    action();
    unsetenv(name);
  };
  const Body racy = [](Scratchpad& shared) { store_shared(shared.at(0), 1); };
  with("TILESIEVE_SMS", "1", [] { EXPECT_EQ(multiprocessor_count(), 1); });
  with("TILESIEVE_SMS", "100", [] { EXPECT_EQ(multiprocessor_count(), 2); });
  with("TILESIEVE_SMS", "1x", [] { EXPECT_THROW(multiprocessor_count(), Error); });
  with("TILESIEVE_SIM_CHECKS", "0", [&] { EXPECT_FALSE(fault_of<32>(racy)); });
  with("TILESIEVE_SIM_SEED", "41",
       [&] { EXPECT_TRUE(std::string(fault_of<32>(racy).value().what()).ends_with(" 41")); });
}

TEST(Machine, DeviceCallsNeedAKernel) { EXPECT_THROW(thread_index(), Error); }

}  // namespace
}  // namespace tilesieve::hw::sim
