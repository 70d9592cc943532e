// Code that runs on the GPU and on the host alike is written for a team: a warp there (see
// warp_team.cuh), and one thread here. All members join every call but load and store_each.
#pragma once

#include <concepts>
#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::hw {

template <class T>
concept Team = requires(int value, bool flag, int* address) {
  { T::kSize } -> std::convertible_to<int>;
  { T::rank() } -> std::same_as<int>;
  { T::min(value) + T::max(value) + T::sum(value) } -> std::same_as<int>;
  { T::from(value, /*rank=*/0) } -> std::same_as<int>;
  { T::votes(flag) } -> std::same_as<std::uint32_t>;  // a bit for each rank
  { T::count_before(flag) } -> std::same_as<int>;     // the lower ranks whose flag is set
  { T::load(address) } -> std::same_as<int>;          // what this kernel may have written
  T::store(address, value);                           // once for the team
  T::store_each(address, value);
};

struct OneThread {
  static constexpr int kSize = 1;
  static TS_HOST_DEVICE int rank() { return 0; }
  static TS_HOST_DEVICE int min(int value) { return value; }
  static TS_HOST_DEVICE int max(int value) { return value; }
  static TS_HOST_DEVICE int sum(int value) { return value; }
  static TS_HOST_DEVICE int from(int value, int /*rank*/) { return value; }
  static TS_HOST_DEVICE std::uint32_t votes(bool flag) { return flag ? 1 : 0; }
  static TS_HOST_DEVICE int count_before(bool /*flag*/) { return 0; }
  template <class T>
  static T load(const T* address) {
    return *address;
  }
  template <class T>
  static void store_each(T* address, const T& value) {
    *address = value;
  }
  template <class T>
  static void store(T* address, const T& value) {
    *address = value;
  }
};

// Combines each member's value with those of all lower ranks, or with kStep = -1 all higher ones.
template <Team T, int kStep = 1, class Combine>
TS_DEVICE int scan(int value, Combine combine) {
  TS_UNROLL
  for (int span = 1; span < T::kSize; span *= 2) {
    const int source = T::rank() - kStep * span;
    const int other = T::from(value, source & (T::kSize - 1));
    if (source >= 0 && source < T::kSize) value = combine(value, other);
  }
  return value;
}

// Combines `carry` with the values of all lower ranks. Then `carry` takes in those of all ranks.
template <Team T, class Combine>
TS_DEVICE int scan_before(int value, int& carry, Combine combine) {
  const int through = combine(carry, scan<T>(value, combine));
  const int lower = T::from(through, (T::rank() - 1) & (T::kSize - 1));
  const int before = T::rank() == 0 ? carry : lower;
  carry = T::from(through, T::kSize - 1);
  return before;
}

// The last of `count` indices that passes `test`. Those that pass come first, and 0 is among them.
template <Team T, class Test>
TS_DEVICE int last_passing(int count, Test test) {
  int first = 0;
  while (count > 1) {
    const int stride = ceil_div(count, T::kSize + 1);
    const int probe = (T::rank() + 1) * stride;
    const int skipped = stride * T::sum(probe < count && test(first + probe) ? 1 : 0);
    first += skipped;
    count = min_of(stride, count - skipped);
  }
  return first;
}

}  // namespace tilesieve::hw
