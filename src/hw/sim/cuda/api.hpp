// What the headers in include/ and the translated source of a CUDA program ask of the simulator.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hw/sim/seam/launch.hpp"

namespace tilesieve::hw::sim {
namespace cuda {

// uint3 and dim3.
struct Index3 {
  unsigned x, y, z;
};

struct Extent3 {
  constexpr Extent3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr Extent3(Index3 index) : x(index.x), y(index.y), z(index.z) {}
  constexpr operator Index3() const { return {x, y, z}; }

  [[nodiscard]] constexpr std::uint64_t count() const { return std::uint64_t{x} * y * z; }
  [[nodiscard]] constexpr Index3 index_of(unsigned rank) const {
    return {rank % x, rank / x % y, rank / x / y};
  }

  unsigned x, y, z;
};

}  // namespace cuda

struct CudaShape {
  cuda::Extent3 grid;
  cuda::Extent3 block;
};

namespace cuda {

// Those of the thread that is running.
struct Builtins {
  Index3 thread;
  Index3 block;
  CudaShape shape;
};
extern Builtins builtins;

// The host's calls. A fault is written to the results, and ends the program.

void start_program(void* dynamic_shared);

struct Launch {
  const char* name;
  Site site;
  CudaShape shape;
  std::size_t dynamic_bytes;
};
void run_kernel(const Launch& launch, void (*run)(const void*, void*), const void* params,
                int params_bytes);
void allow_dynamic_bytes(int bytes);
void* create_stream(Site site);

inline constexpr std::size_t kMostGlobalBytes = std::size_t{1} << 28;
enum class Memory : std::uint8_t { kDevice, kSharedWithHost };
void* allocate(std::size_t bytes, Memory memory, Site site);
void deallocate(void* data, Site site);

// A side is checked if it is said to be on the device, or lies near the device's memory.
struct Side {
  const void* address;
  bool on_device;
};
void copy_bytes(Side to, Side from, std::size_t bytes, Site site);
void fill_bytes(void* to, int byte, std::size_t bytes, Site site);

void declare_device_variable(const char* name, void* data, const volatile void* initial,
                             std::size_t bytes, bool is_constant);

// An access this far beyond a variable is still reported by the variable's name.
inline constexpr std::size_t kMargin = 1 << 18;
void declare_shared_variable(const char* name, void* data, std::size_t bytes);

// The calls of device code, which are reported at their caller's line.

struct Votes {
  int yes;
  int voters;
};
Votes sync_threads(bool vote) noexcept;

// Waits for the lanes of `mask` that have not exited. `words` brings this lane's word in its place,
// and takes away all of theirs. Returns who took part.
std::uint32_t exchange(const char* name, std::uint32_t mask, std::uint64_t* words) noexcept;
void sync_lanes(std::uint32_t mask) noexcept;
std::uint32_t active_lanes() noexcept;

void fence(bool whole_device) noexcept;

// No other thread runs between these two.
std::uint64_t begin_atomic(void* address, int bytes) noexcept;
void end_atomic(void* address, int bytes, std::uint64_t value) noexcept;

// cp.async. What `source_bytes` leaves of `bytes` is zeros.
void start_copy(void* to, const void* from, std::size_t bytes, std::size_t source_bytes) noexcept;
void commit_copy_group() noexcept;
void wait_copy_groups(std::size_t pending) noexcept;

void refuse(const char* what, Site site = {}) noexcept;
void trap(const char* why) noexcept;

}  // namespace cuda
}  // namespace tilesieve::hw::sim
