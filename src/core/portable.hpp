// What code needs in order to compile both for the host and for the GPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TS_HOST_DEVICE __host__ __device__ __forceinline__
#define TS_DEVICE __device__ __forceinline__
#define TS_UNROLL _Pragma("unroll")
#define TS_NO_UNROLL _Pragma("unroll 1")
#else
#define TS_HOST_DEVICE inline
#define TS_DEVICE inline
#define TS_UNROLL
#define TS_NO_UNROLL
#endif

namespace tilesieve {

// Storage types: arithmetic goes through fp32.
struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

template <class T>
TS_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TS_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// By value, unlike std::min and std::max: device code cannot bind a reference to a constant.
template <class T>
TS_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TS_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TS_HOST_DEVICE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

}  // namespace tilesieve
