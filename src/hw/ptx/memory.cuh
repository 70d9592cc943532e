// Ordinary loads and stores. A T moves in accesses of min(alignof(T), 16) bytes.
#pragma once

#include <cstdint>

#include "hw/ptx/watchdog.cuh"
#include "hw/ptx/words.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {

// `object` is part of the struct that the kernel received as its shared memory.
template <class T>
TS_DEVICE SharedAddress address_of(const T& object) {
  return {static_cast<std::uint32_t>(__cvta_generic_to_shared(&object))};
}

template <class T>
TS_DEVICE T load_shared(SharedAddress address, Site = {}) {
  return detail::load_words<T>(__cvta_shared_to_generic(address.offset),
                               [](const auto* word) { return *word; });
}

template <class T>
TS_DEVICE void store_shared(SharedAddress address, const T& value, Site = {}) {
  detail::store_words(__cvta_shared_to_generic(address.offset), value,
                      [](auto* word, auto bits) { *word = bits; });
}

template <class T>
TS_DEVICE T load_global(const T* address, Site = {}) {
  return detail::load_words<T>(address, [](const auto* word) { return *word; });
}

// Predicated stores. Written in C++, one may become a branch or several narrow stores.
TS_DEVICE void store_global_if(bool wanted, void* address, const Vector<std::uint32_t, 4>& words,
                               Site = {}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(static_cast<int>(wanted))
      : "memory");
}

TS_DEVICE void store_global_if(bool wanted, void* address, const Vector<std::uint32_t, 2>& words,
                               Site = {}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(address),
      "r"(words[0]), "r"(words[1]), "r"(static_cast<int>(wanted))
      : "memory");
}

TS_DEVICE void store_global_if(bool wanted, void* address, float number, Site = {}) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(address),
               "f"(number), "r"(static_cast<int>(wanted))
               : "memory");
}

template <class T>
TS_DEVICE void store_global(T* address, const T& value, Site = {}) {
  detail::store_words(address, value, []<class Word>(Word* word, Word bits) {
    if constexpr (sizeof(Word) == 16) {
      store_global_if(true, word, Vector<std::uint32_t, 4>{bits.x, bits.y, bits.z, bits.w});
    } else {
      *word = bits;
    }
  });
}

// ldmatrix.x4: lanes 8m to 8m+7 name the 16-byte rows of matrix m. Word m of lane l receives
// 16-bit elements 2(l%4) and 2(l%4)+1 of its row l/4.
TS_DEVICE Array<std::uint32_t, 4> load_matrices(SharedAddress row, Site = {}) {
  Array<std::uint32_t, 4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row.offset)
               : "memory");
  return words;
}

// The same with each matrix transposed: a word holds rows 2(l%4) and 2(l%4)+1 of column l/4.
TS_DEVICE Array<std::uint32_t, 4> load_transposed_matrices(SharedAddress row, Site = {}) {
  Array<std::uint32_t, 4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row.offset)
               : "memory");
  return words;
}

// stmatrix.x4, the inverse of load_matrices.
TS_DEVICE void store_matrices(SharedAddress row, const Array<std::uint32_t, 4>& words, Site = {}) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row.offset),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Relaxed: it orders no other access. Returns the earlier value.
TS_DEVICE int atomic_add(int* counter, int amount, Site = {}) { return atomicAdd(counter, amount); }

// Adds in L2 without waiting, and flushes subnormals to zero. Relaxed too.
TS_DEVICE void add_global(float* sum, float amount, Site = {}) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(amount) : "memory");
}

// Publishes this thread's earlier writes to whoever waits for `value`, in any block.
TS_DEVICE void store_release(int* flag, int value, Site = {}) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// One look. If it finds `value`, it does what wait_until_equal would.
TS_DEVICE bool is_equal(const int* flag, int value, Site = {}) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  return seen == value;
}

TS_DEVICE void wait_until_equal(const int* flag, int value, Site = {}) {
  detail::spin_until([&] { return is_equal(flag, value); });
}

}  // namespace tilesieve::hw
