// Every choice that the hardware is free to make, drawn from one seed.
#pragma once

#include <cstdint>
#include <random>

namespace tilesieve::hw::sim {

// Seeds 0 to 5 are the six styles: asynchronous work finishes early, late or in between (seed % 3),
// and warps either take fair turns or run as far ahead as they can (seed % 2).
class Schedule {
 public:
  explicit Schedule(std::uint64_t seed) : seed_(seed), random_(seed) {}

  // The turns that an asynchronous operation takes. Whatever it is, the operation due first
  // finishes when no warp can run.
  std::int64_t draw_delay() {
    switch (seed_ % 3) {
      case 0:
        return 0;
      case 1:
        return (std::int64_t{1} << 40) + static_cast<std::int64_t>(random_() % 4096);
      default:
        return static_cast<std::int64_t>(random_() % (std::uint64_t{2} << random_() % 10));
    }
  }

  // Of the warps that can run, the one with the least rank does.
  std::uint64_t first_rank() { return random_() >> 44; }

  std::uint64_t rank_after_turn(std::uint64_t rank) {
    if (seed_ % 2 == 0) return (++turns_ << 16) + first_rank();
    return random_() % 256 == 0 ? first_rank() : rank;
  }

 private:
  std::uint64_t seed_;
  std::uint64_t turns_ = 0;
  std::mt19937_64 random_;
};

}  // namespace tilesieve::hw::sim
