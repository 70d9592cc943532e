// Barriers, fences, and what the lanes of a warp do together.
#pragma once

#include <cstdint>

#include "atomics.h"
#include "language.h"

inline void __syncthreads() { tilesieve::hw::sim::cuda::sync_threads(false); }
inline int __syncthreads_count(int vote) {
  return tilesieve::hw::sim::cuda::sync_threads(vote).yes;
}
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __syncwarp(unsigned mask = ~0U) { tilesieve::hw::sim::cuda::sync_lanes(mask); }
inline unsigned __activemask() { return tilesieve::hw::sim::cuda::active_lanes(); }

inline void __threadfence_block() { tilesieve::hw::sim::cuda::fence(false); }
inline void __threadfence() { tilesieve::hw::sim::cuda::fence(true); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {}

namespace tilesieve::hw::sim::cuda {

// Every lane's value in one warp call.
template <class T>
class Exchanged {
 public:
  Exchanged(const char* call, unsigned mask, T value) {
    words_[lane] = to_word(value);
    lanes_ = exchange(call, mask, words_);
  }

  T of(int source) const { return from_word<T>(words_[source]); }

  // The lanes that took part and whose word passes `test`.
  template <class Test>
  unsigned where(Test test) const {
    unsigned lanes = 0;
    for (int i = 0; i < kWarpSize; ++i) lanes |= unsigned{test(words_[i])} << i;
    return lanes & lanes_;
  }

  template <class Combine>
  T folded(Combine combine) const {
    T total = of(lane);
    for (int i = 0; i < kWarpSize; ++i) {
      if (i != lane && (lanes_ >> i & 1) != 0) total = combine(total, of(i));
    }
    return total;
  }

  const int lane = lane_index();

 private:
  std::uint64_t words_[kWarpSize];
  unsigned lanes_;
};

}  // namespace tilesieve::hw::sim::cuda

// `first` is the first lane of the caller's group of `width`. A source beyond it gives `lane`.
#define TS_SIM_SHUFFLE(name, source)                                      \
  template <class T>                                                      \
  T name(unsigned mask, T value, int operand, int width = warpSize) {     \
    const tilesieve::hw::sim::cuda::Exchanged<T> all(#name, mask, value); \
    const int lane = all.lane;                                            \
    const int first = lane & -width;                                      \
    operand &= warpSize - 1;                                              \
    return all.of(source);                                                \
  }
TS_SIM_SHUFFLE(__shfl_sync, first + (operand & (width - 1)))
TS_SIM_SHUFFLE(__shfl_up_sync, lane - operand >= first ? lane - operand : lane)
TS_SIM_SHUFFLE(__shfl_down_sync, lane + operand < first + width ? lane + operand : lane)
TS_SIM_SHUFFLE(__shfl_xor_sync, (lane ^ operand) < first + width ? lane ^ operand : lane)

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return tilesieve::hw::sim::cuda::Exchanged<bool>("a warp vote", mask, vote)
      .where([](std::uint64_t word) { return word != 0; });
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  const std::uint64_t own = tilesieve::hw::sim::cuda::to_word(value);
  return tilesieve::hw::sim::cuda::Exchanged<T>("__match_any_sync", mask, value)
      .where([=](std::uint64_t word) { return word == own; });
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
  const std::uint64_t own = tilesieve::hw::sim::cuda::to_word(value);
  const bool same = tilesieve::hw::sim::cuda::Exchanged<T>("__match_all_sync", mask, value)
                        .where([=](std::uint64_t word) { return word != own; }) == 0;
  *all_match = same;
  return same ? mask : 0;
}

#define TS_SIM_REDUCE(name, result)                                                         \
  template <class T>                                                                        \
  T name(unsigned mask, T value) {                                                          \
    return tilesieve::hw::sim::cuda::Exchanged<T>(#name, mask, value).folded([](T a, T b) { \
      return result;                                                                        \
    });                                                                                     \
  }
TS_SIM_REDUCE(__reduce_add_sync, a + b)
TS_SIM_REDUCE(__reduce_min_sync, b < a ? b : a)
TS_SIM_REDUCE(__reduce_max_sync, a < b ? b : a)
TS_SIM_REDUCE(__reduce_and_sync, (a & b))
TS_SIM_REDUCE(__reduce_or_sync, a | b)
TS_SIM_REDUCE(__reduce_xor_sync, a ^ b)
