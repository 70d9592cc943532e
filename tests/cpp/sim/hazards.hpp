// Runs a kernel with a fault, and again with what its report suggests.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <initializer_list>
#include <string>

#include "snippet.hpp"

namespace tilesieve::hw::sim {

inline constexpr int kSeeds = 12;
inline constexpr int kTileBytes = 64 * 64 * 2;

class Hazards : public testing::Test {
 protected:
  using Kernel = std::function<void(Scratchpad&, bool fixed)>;

  template <int kThreads>
  std::optional<Fault> run(const Kernel& kernel, bool fixed, std::uint64_t seed) {
    Session session({.seed = seed});
    session.declare("input", input_.data(), kTileBytes, Contents::kInput);
    session.declare("output", output_.data(), kOutputBytes, Contents::kUnwritten);
    session.declare("flags", flags_.data(), sizeof(flags_), Contents::kUnwritten);
    zero_async(flags_.data(), sizeof(flags_), nullptr);
    return fault_of<kThreads>([&](Scratchpad& shared) { kernel(shared, fixed); }, blocks_, launch_);
  }

  template <int kThreads = 64>
  void expect(Hazard hazard, std::initializer_list<const char*> phrases, const Kernel& kernel) {
    for (int seed = 0; seed < kSeeds; ++seed) {
      if (const auto fault = run<kThreads>(kernel, true, seed))
        FAIL() << "fixed: " << fault->what();
      const auto fault = run<kThreads>(kernel, false, seed);
      if (!fault) FAIL() << "no fault with seed " << seed;
      const std::string report = fault->what();
      ASSERT_EQ(fault->hazard(), hazard) << report;
      for (const char* phrase : phrases)
        ASSERT_NE(report.find(phrase), std::string::npos) << report;
      ASSERT_NE(report.find("_test.cpp:"), std::string::npos) << report;
      ASSERT_TRUE(report.ends_with(text("seed:   ", seed))) << report;
    }
  }

  void load(Scratchpad& shared, Barrier& filled, Site site = {}) {
    bulk_load(shared.at(0), input_.data(), kTileBytes, filled, site);
  }

  void fill(Scratchpad& shared, Site site = {}) {
    if (thread_index() == 0) {
      arrive_expecting(shared.barrier, kTileBytes, site);
      load(shared, shared.barrier, site);
    }
    wait(shared.barrier, 0, site);
  }

  static void multiply(Scratchpad& shared, Accumulator<64>& d, Site site = {}) {
    start_product<4>(d, shared.tile.rows_from(0), shared.tile.rows_from(0), false, site);
  }

  static constexpr int kOutputBytes = 64;
  alignas(16) std::array<std::byte, kTileBytes> input_{};
  alignas(16) std::array<float, 32> output_{};  // only half of it is declared
  std::array<int, 2> flags_{};
  int blocks_ = 1;
  LaunchOptions launch_;
};

}  // namespace tilesieve::hw::sim
