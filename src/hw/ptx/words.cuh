// Moves any plain struct as the widest words that its alignment allows.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/portable.hpp"

namespace tilesieve::hw::detail {

template <class T>
using WordOf = std::conditional_t<
    alignof(T) >= 16, uint4,
    std::conditional_t<
        alignof(T) == 8, uint2,
        std::conditional_t<alignof(T) == 4, std::uint32_t,
                           std::conditional_t<alignof(T) == 2, std::uint16_t, std::uint8_t>>>>;

template <class T>
inline constexpr int kWordsIn = sizeof(T) / sizeof(WordOf<T>);

template <class T, class Load>
TS_DEVICE T load_words(const void* address, Load load) {
  WordOf<T> words[kWordsIn<T>];
  TS_UNROLL
  for (int i = 0; i < kWordsIn<T>; ++i) words[i] = load(static_cast<const WordOf<T>*>(address) + i);
  T value;
  std::memcpy(&value, words, sizeof(T));
  return value;
}

template <class T, class Store>
TS_DEVICE void store_words(void* address, const T& value, Store store) {
  WordOf<T> words[kWordsIn<T>];
  std::memcpy(words, &value, sizeof(T));
  TS_UNROLL
  for (int i = 0; i < kWordsIn<T>; ++i) store(static_cast<WordOf<T>*>(address) + i, words[i]);
}

}  // namespace tilesieve::hw::detail
