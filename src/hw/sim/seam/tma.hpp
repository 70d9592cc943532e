#pragma once

#include <span>

#include "hw/types.hpp"

namespace tilesieve::hw {

struct TensorMap {
  TensorMapSpec spec;
};

TensorMap make_tensor_map(const TensorMapSpec& spec);

template <int kRank>
using Coordinates = Array<int, kRank>;

namespace sim {

void load_box(SharedAddress to, const TensorMap& map, std::span<const int> at, Barrier& filled,
              Site site);
void store_box(const TensorMap& map, std::span<const int> at, SharedAddress from, Site site);
void wait_stores(int pending, bool until_done, Site site);

}  // namespace sim

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}

inline void tma_prefetch(const TensorMap& /*map*/, Coordinates<3> /*at*/) {}
inline void tma_prefetch(const TensorMap& /*map*/, Coordinates<4> /*at*/) {}
inline void tma_prefetch(const TensorMap& /*map*/, Coordinates<5> /*at*/) {}

inline void tma_load(SharedAddress to, const TensorMap& map, Coordinates<4> at, Barrier& filled,
                     Eviction /*eviction*/ = Eviction::kNormal, Site site = {}) {
  sim::load_box(to, map, at.values, filled, site);
}

inline void tma_store(const TensorMap& map, Coordinates<4> at, SharedAddress from,
                      Eviction /*eviction*/ = Eviction::kNormal, Site site = {}) {
  sim::store_box(map, at.values, from, site);
}

inline void tma_load(SharedAddress to, const TensorMap& map, Coordinates<3> at, Barrier& filled,
                     Eviction /*eviction*/, Site site = {}) {
  sim::load_box(to, map, at.values, filled, site);
}

inline void tma_store(const TensorMap& map, Coordinates<3> at, SharedAddress from, Site site = {}) {
  sim::store_box(map, at.values, from, site);
}

inline void tma_load(SharedAddress to, const TensorMap& map, Coordinates<5> at, Barrier& filled,
                     Eviction /*eviction*/, Site site = {}) {
  sim::load_box(to, map, at.values, filled, site);
}

inline void tma_store(const TensorMap& map, Coordinates<5> at, SharedAddress from,
                      Eviction /*eviction*/, Site site = {}) {
  sim::store_box(map, at.values, from, site);
}

void bulk_load(SharedAddress to, const void* from, int bytes, Barrier& filled, Site site = {});
void bulk_store(void* to, SharedAddress from, int bytes, Site site = {});
void bulk_add(float* to, SharedAddress from, int bytes, Site site = {});
void commit_stores(Site site = {});

template <int kPending>
void wait_stores_read(Site site = {}) {
  sim::wait_stores(kPending, false, site);
}

template <int kPending>
void wait_stores_done(Site site = {}) {
  sim::wait_stores(kPending, true, site);
}

}  // namespace tilesieve::hw
