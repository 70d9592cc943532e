#pragma once

#include <cstdint>

#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "hw/team.hpp"

namespace tilesieve::hw {

struct WarpTeam {
  static constexpr int kSize = kWarpSize;
  static TS_DEVICE int rank() { return lane_index(); }
  static TS_DEVICE int min(int value) { return warp_min(value); }
  static TS_DEVICE int max(int value) { return warp_max(value); }
  static TS_DEVICE int sum(int value) { return warp_sum(value); }
  static TS_DEVICE int from(int value, int rank) { return shuffle(value, rank); }
  static TS_DEVICE std::uint32_t votes(bool flag) { return ballot(flag); }
  static TS_DEVICE int count_before(bool flag) {
    return count_bits(ballot(flag) & ~ones_from(rank()));
  }
  template <class T>
  static TS_DEVICE T load(const T* address, Site site = {}) {
    return load_global(address, site);
  }
  template <class T>
  static TS_DEVICE void store_each(T* address, const T& value, Site site = {}) {
    store_global(address, value, site);
  }
  template <class T>
  static TS_DEVICE void store(T* address, const T& value, Site site = {}) {
    if (rank() == 0) store_global(address, value, site);
  }
};

}  // namespace tilesieve::hw
