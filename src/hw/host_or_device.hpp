// The part of the seam that code shared by kernels and the host may use.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

#ifdef __CUDACC__
#include "hw/ptx/words.cuh"
#endif
#ifdef TILESIEVE_SIM
#include "hw/hw.cuh"
#endif

namespace tilesieve::hw {

#ifdef TILESIEVE_SIM
inline constexpr bool kSimulated = true;
#else
inline constexpr bool kSimulated = false;
#endif

// Reads memory that nothing writes while the kernel runs, as wide as T's alignment allows.
#ifdef TILESIEVE_SIM
template <class T>
T load_constant(const T* address, Site site = {}) {
  return load_global(address, site);
}
#else
template <class T>
TS_HOST_DEVICE T load_constant(const T* address) {
#ifdef __CUDA_ARCH__
  return detail::load_words<T>(address, [](const auto* word) { return __ldg(word); });
#else
  return *address;
#endif
}
#endif

// Returns `value`, hiding where it came from. What is derived from it is then computed where it is
// used, instead of before the main loop, where it would hold registers throughout.
template <class T>
TS_HOST_DEVICE T opaque(T value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

template <class T>
TS_HOST_DEVICE T* opaque(T* pointer) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(pointer));
#endif
  return pointer;
}

// The position of the lowest bit that is set. `bits` is not 0.
TS_HOST_DEVICE int lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

// A word whose bits `first` to 31 are set; none if first >= 32. `first` is not negative.
TS_HOST_DEVICE std::uint32_t ones_from(int first) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(0U, ~0U, first);
#else
  return first >= 32 ? 0U : ~0U << first;
#endif
}

}  // namespace tilesieve::hw
