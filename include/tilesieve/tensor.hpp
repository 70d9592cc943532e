#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "tilesieve/error.hpp"

struct CUstream_st;

namespace tilesieve {

enum class DType {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

struct Device {
  enum class Kind { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  friend constexpr bool operator==(const Device&, const Device&) = default;
};

/// A `cudaStream_t`. Work on the CPU ignores it and is finished when the call returns.
using Stream = CUstream_st*;

/// Memory that the caller owns, with strides counted in elements.
struct TILESIEVE_API TensorView {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  static TensorView contiguous(const void* data, DType dtype, Device device,
                               std::initializer_list<std::int64_t> shape);
};

/// Scratch memory on the tensors' device, for one call at a time. It need not be initialised.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

enum class Backend { kAuto, kSm90, kCpu, kSim, kSm80 };

}  // namespace tilesieve
