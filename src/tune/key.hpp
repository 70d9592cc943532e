// What a tuned choice is filed under.
#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "gemm/engine.hpp"

namespace tilesieve::tune {

// In the cache's own words. M comes last, so entries that differ only in it are neighbours.
struct Key {
  std::string device;
  int kernels = 0;
  std::string a;
  std::string b;
  std::string out;
  std::string scaling;
  std::string epilogue;
  std::string accumulate;
  bool batch_invariant = false;
  std::int64_t batch = 1;  // or the experts, if the epilogue says "grouped"
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t m = 0;  // a bucket

  friend auto operator<=>(const Key&, const Key&) = default;
};

Key key_of(const gemm::Engine& engine, const gemm::Problem& problem);

// The one rule for both tuning and look-up: M rounds up to 16, 32, 64, 128, and from there to the
// next of 192, 256, 384, 512, 768 and so on. All past 16384 share that bucket; in a grouped
// product, whose experts share out M, all past 262144.
std::int64_t bucket_of(std::int64_t m, bool grouped);

}  // namespace tilesieve::tune
