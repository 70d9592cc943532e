// Plain C++ accesses, in a program that links tilesieve::simulator as a user's does.
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "hw/hw.cuh"
#include "hw/sim/fault.hpp"
#include "hw/sim/session.hpp"

namespace tilesieve::hw::sim {
namespace {

using Floats = std::array<float, 64>;

template <class Body>
struct Plain {
  using Params = Body;
  using SharedMemory = Floats;
  static constexpr int kThreads = 64;
  static constexpr const char* kName = "plain";

  static void run(const Body& body, Floats& shared) { body(shared); }
};

class PlainAccesses : public testing::Test {
 protected:
  template <class Body>
  std::string report_of(const Body& body, bool declares = true) {
    Session session;
    if (declares) session.declare("out", out_.data(), sizeof(Floats), Contents::kWritten);
    try {
      launch<Plain<Body>>(1, body, nullptr);
      return "no faults";
    } catch (const Fault& fault) {
      return fault.what();
    }
  }

  std::array<float, 65> out_{};  // the last is not declared
};

void expect_in(const std::string& report, const std::string& phrase) {
  EXPECT_NE(report.find(phrase), std::string::npos) << report;
}

TEST_F(PlainAccesses, AMissingBarrier) {
  for (const bool fixed : {false, true}) {
    const int line = __LINE__ + 4;
    const std::string report = report_of([fixed, out = out_.data()](Floats& shared) {
      shared[thread_index()] = 1;
      if (fixed) sync_block();
      out[thread_index()] = shared[63 - thread_index()];
    });
    expect_in(report, fixed ? "no faults" : text("load at tests/cpp/sim/plain_test.cpp:", line));
  }
}

TEST_F(PlainAccesses, GlobalMemory) {
  float* const out = out_.data();
  expect_in(report_of([out](Floats&) { out[0] += 1; }), "race in kernel plain: byte 0 of out");
  expect_in(report_of([out](Floats&) { out[thread_index() + 1] = 1; }), "out, which has 256");
}

TEST_F(PlainAccesses, WhatCannotBeSeenIsRefused) {
  const auto store = [out = out_.data()](Floats&) { out[thread_index()] = 1; };
  expect_in(report_of(store, false), "Session::declare each tensor");
  expect_in(report_of(store), "no faults");
  try {
    run_grid({.name = "unseen", .blocks = 1, .threads = 32, .run = [](const void*, void*) {}});
    FAIL();
  } catch (const Fault& fault) {
    EXPECT_EQ(fault.hazard(), Hazard::kNotModelled);
  }
}

}  // namespace
}  // namespace tilesieve::hw::sim
