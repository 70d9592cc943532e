// Atomics. They are relaxed: only a __threadfence before one makes it order other memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "language.h"

namespace tilesieve::hw::sim::cuda {

template <class T>
struct BitsOf {
  unsigned char bytes[sizeof(T)];
};

// Values of up to eight bytes cross to the simulator as words.
template <class T>
std::uint64_t to_word(T value) {
  static_assert(sizeof(T) <= 8);
  union {
    std::uint64_t word = 0;
    BitsOf<T> bits;
  } both;
  both.bits = __builtin_bit_cast(BitsOf<T>, value);
  return both.word;
}

template <class T>
T from_word(std::uint64_t word) {
  union {
    std::uint64_t word;
    BitsOf<T> bits;
  } both{word};
  return __builtin_bit_cast(T, both.bits);
}

template <class T, class Update>
T atomically(T* address, Update update) {
  const T old = from_word<T>(begin_atomic(address, sizeof(T)));
  end_atomic(address, sizeof(T), to_word<T>(update(old)));
  return old;
}

}  // namespace tilesieve::hw::sim::cuda

#define TS_SIM_ATOMIC(name, result)                                                           \
  template <class T>                                                                          \
  T name(T* address, std::type_identity_t<T> value) {                                         \
    return tilesieve::hw::sim::cuda::atomically(address, [=](T old) -> T { return result; }); \
  }
TS_SIM_ATOMIC(atomicAdd, old + value)
TS_SIM_ATOMIC(atomicSub, old - value)
TS_SIM_ATOMIC(atomicExch, value)
TS_SIM_ATOMIC(atomicMin, value < old ? value : old)
TS_SIM_ATOMIC(atomicMax, old < value ? value : old)
TS_SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
TS_SIM_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
TS_SIM_ATOMIC(atomicAnd, (old & value))
TS_SIM_ATOMIC(atomicOr, old | value)
TS_SIM_ATOMIC(atomicXor, old ^ value)

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return tilesieve::hw::sim::cuda::atomically(address,
                                              [=](T old) { return old == expected ? value : old; });
}
