#pragma once

#include <bit>
#include <cstdint>

#include "hw/stages.hpp"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

std::uint32_t shuffle_word(std::uint32_t word, int source_lane, Site site);
std::uint32_t uniform_word(std::uint32_t word, Site site);
void set_registers(int registers, bool grow, Site site);

}  // namespace sim

inline constexpr std::uint32_t kAllLanes = ~0U;

int thread_index();
int block_index();
int block_count();
inline int lane_index() { return thread_index() % kWarpSize; }
inline int warp_index() { return thread_index() / kWarpSize; }

template <class T>
T shuffle(T value, int source_lane, Site site = {}) {
  return std::bit_cast<T>(
      sim::shuffle_word(std::bit_cast<std::uint32_t>(value), source_lane, site));
}

template <class T>
T shuffle_xor(T value, int lane_mask, Site site = {}) {
  return shuffle(value, lane_index() ^ lane_mask, site);
}

template <class T>
T uniform(T value, Site site = {}) {
  return std::bit_cast<T>(sim::uniform_word(std::bit_cast<std::uint32_t>(value), site));
}

std::uint32_t ballot(bool vote, Site site = {});
inline bool warp_any(bool vote, Site site = {}) { return ballot(vote, site) != 0; }
int warp_min(int value, Site site = {});
int warp_max(int value, Site site = {});
int warp_sum(int value, Site site = {});
bool elect_one(Site site = {});

template <int kRegisters>
void shrink_registers(Site site = {}) {
  sim::set_registers(kRegisters, false, site);
}

template <int kRegisters>
void grow_registers(Site site = {}) {
  sim::set_registers(kRegisters, true, site);
}

inline void keep_branch() {}

inline void stamp(Stage /*stage*/) {}
void name_role(const char* name);

}  // namespace tilesieve::hw
