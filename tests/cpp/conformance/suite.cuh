// The conformance suite runs each primitive of the seam against an expectation that is worked out
// on the host. One source is built for the GPU and for the simulator, so the two agree where both
// pass. It has no test framework, so that one file can be copied to a machine with a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "hw/hw.cuh"

namespace tilesieve::conformance {

// Registers a case, from a variable at namespace scope.
struct Case {
  Case(const char* name, void (*run)()) noexcept;

  const char* name;
  void (*run)();
  const Case* previous;
};

// Both record a failure of the running case and go on. NaN equals NaN.
void expect_near(double got, double wanted, double tolerance, const std::string& what, int index);

inline void expect_equal(double got, double wanted, const std::string& what, int index = 0) {
  expect_near(got, wanted, 0, what, index);
}

// Zeroed memory that both the host and kernels reach. It lasts until the case ends.
void* allocate_bytes(std::size_t bytes);

template <class T>
T* allocate(int count) {
  return static_cast<T*>(allocate_bytes(count * sizeof(T)));
}

void finish_kernels();

template <class Kernel>
void run(const typename Kernel::Params& params, int blocks = 1, hw::LaunchOptions options = {}) {
  hw::launch<Kernel>(blocks, params, nullptr, options);
  finish_kernels();
}

// The same well-mixed bits on every machine.
TS_HOST_DEVICE std::uint32_t scramble(std::uint32_t index) {
  index = (index + 1) * 0x9e3779b1U;
  index = (index ^ index >> 15) * 0x85ebca6bU;
  return index ^ index >> 13;
}

// Where a swizzle of `span` bytes puts a byte, as PTX draws it: in each 128-byte line, the 16-byte
// chunks trade places according to the line's number.
inline int after_swizzle(int byte, int span) {
  const int line = byte / 128;
  const int chunk = byte % 128 / 16;
  return line * 128 + (chunk ^ line % (span / 16)) * 16 + byte % 16;
}

// Sets up a barrier for one thread's copies. The whole block calls this.
TS_DEVICE void set_up(hw::Barrier& barrier, hw::Site site = {}) {
  if (hw::thread_index() == 0) {
    hw::init_barrier(barrier, 1, site);
    hw::fence_barrier_init(site);
  }
  hw::sync_block(site);
}

}  // namespace tilesieve::conformance
