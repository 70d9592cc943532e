#pragma once

#include <cstdint>

#include "hw/types.hpp"

namespace tilesieve::hw {
namespace sim {

// A value's size, and that of the accesses that move it.
struct Shape {
  int bytes;
  int width;
};

template <class T>
inline constexpr Shape kShapeOf{sizeof(T), alignof(T) < 16 ? alignof(T) : 16};

SharedAddress shared_address(const void* object);
void read_shared(void* value, SharedAddress address, Shape shape, Site site);
void write_shared(SharedAddress address, const void* value, Shape shape, Site site);
void read_global(void* value, const void* address, Shape shape, Site site);
void write_global(void* address, const void* value, Shape shape, Site site);

}  // namespace sim

template <class T>
SharedAddress address_of(const T& object) {
  return sim::shared_address(&object);
}

template <class T>
T load_shared(SharedAddress address, Site site = {}) {
  T value;
  sim::read_shared(&value, address, sim::kShapeOf<T>, site);
  return value;
}

template <class T>
void store_shared(SharedAddress address, const T& value, Site site = {}) {
  sim::write_shared(address, &value, sim::kShapeOf<T>, site);
}

template <class T>
T load_global(const T* address, Site site = {}) {
  T value;
  sim::read_global(&value, address, sim::kShapeOf<T>, site);
  return value;
}

template <class T>
void store_global(T* address, const T& value, Site site = {}) {
  sim::write_global(address, &value, sim::kShapeOf<T>, site);
}

template <class T>
void store_global_if(bool wanted, void* address, const T& value, Site site = {}) {
  if (wanted) store_global(static_cast<T*>(address), value, site);
}

Array<std::uint32_t, 4> load_matrices(SharedAddress row, Site site = {});
Array<std::uint32_t, 4> load_transposed_matrices(SharedAddress row, Site site = {});
void store_matrices(SharedAddress row, const Array<std::uint32_t, 4>& words, Site site = {});

int atomic_add(int* counter, int amount, Site site = {});
void add_global(float* sum, float amount, Site site = {});
void store_release(int* flag, int value, Site site = {});
bool is_equal(const int* flag, int value, Site site = {});
void wait_until_equal(const int* flag, int value, Site site = {});

}  // namespace tilesieve::hw
