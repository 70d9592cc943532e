// The types that both sides of the seam share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::hw {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kWarpsPerWarpgroup = kWarpgroupSize / kWarpSize;
inline constexpr int kMaxSharedBytes = 227 * 1024;
// What a block may have on every card from compute capability 8.0 on.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// Where a call stands in a kernel's source, for the simulator's reports. Empty on the GPU.
struct Site {
#ifdef TILESIEVE_SIM
  constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())  // NOLINT
      : file(file), line(line) {}
  const char* file;
  int line;
#endif
};

// A fixed array that device code can use; in registers if every index is a constant.
template <class T, int kSize, std::size_t kAlignment = alignof(T)>
struct alignas(kAlignment) Array {
  T values[kSize];

  TS_HOST_DEVICE constexpr T& operator[](int index) { return values[index]; }
  TS_HOST_DEVICE constexpr const T& operator[](int index) const { return values[index]; }
};

// An array that is loaded and stored as one access.
template <class T, int kSize>
using Vector = Array<T, kSize, sizeof(T) * kSize>;

// A byte offset into the block's shared memory.
struct SharedAddress {
  std::uint32_t offset;

  TS_HOST_DEVICE constexpr SharedAddress operator+(int bytes) const {
    return {offset + static_cast<std::uint32_t>(bytes)};
  }
};

// Room for a T in shared memory. It has no accessors: every access goes through the seam.
template <class T>
class alignas(T) Shared {
  [[maybe_unused]] std::byte bytes_[sizeof(T)];
};

// An mbarrier.
class alignas(8) Barrier {
  [[maybe_unused]] std::uint64_t state_;
};

// The shared memory of a kernel that needs none.
struct NoSharedMemory {};

// What a launch may ask for beyond a grid.
struct LaunchOptions {
  // Consecutive blocks that run together and reach each other's shared memory; at most 8.
  int cluster_blocks = 1;
  // The kernel may start before the stream's previous one ends: see wait_for_previous_kernel.
  bool starts_early = false;
};

// How many of a kernel's blocks must fit on one SM, which caps its registers.
template <class Kernel>
inline constexpr int kBlocksPerMultiprocessor = 1;
template <class Kernel>
  requires requires { Kernel::kBlocksPerMultiprocessor; }
inline constexpr int kBlocksPerMultiprocessor<Kernel> = Kernel::kBlocksPerMultiprocessor;

// Which lines L2 gives up first. The values are the hardware's encodings of these policies.
enum class Eviction : std::uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

// Which axis of a wgmma operand is contiguous: the summed one, or the other.
enum class Major : std::uint8_t { kK, kMN };

// A wgmma operand in shared memory. `descriptor` is PTX's matrix descriptor.
template <class Element, Major kMajor>
struct SharedOperand {
  std::uint64_t descriptor;
};

enum class Swizzle : std::uint8_t { kNone, k32Bytes, k64Bytes, k128Bytes };

// A tensor in global memory and the box that one TMA instruction moves, innermost axis first.
// What a box holds outside the tensor is loaded as zeros, and not stored.
struct TensorMapSpec {
  static constexpr int kMaxRank = 5;

  const void* data = nullptr;
  int element_bytes = 0;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> extents{};
  std::array<std::int64_t, kMaxRank> byte_strides{};  // the first is ignored
  std::array<int, kMaxRank> box{};
  Swizzle swizzle = Swizzle::kNone;
};

}  // namespace tilesieve::hw
