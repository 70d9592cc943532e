// The 8-bit floating-point formats: products on the tensor cores, and conversions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hw/ptx/mma.cuh"
#include "hw/ptx/wgmma.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace detail {

template <class Format>
inline constexpr const char* kFormatSuffix = std::is_same_v<Format, Float8E4M3> ? ".e4m3" : ".e5m2";

template <class FormatA, class FormatB>
inline constexpr Text kFp8ShapeAndTypes =
    Text{} + "k32.f32" + kFormatSuffix<FormatA> + kFormatSuffix<FormatB>;

template <class FormatA, class FormatB>
inline constexpr Text kFp8MmaShapeAndTypes =
    Text{} + "k32.row.col.f32" + kFormatSuffix<FormatA> + kFormatSuffix<FormatB>;

}  // namespace detail

// D[64, N] (+)= A[64, 32] B[32, N], on bytes in the named formats. The sum keeps about 14 bits.
template <class FormatA, class FormatB, int kColumns>
TS_DEVICE void wgmma_fp8(Accumulator<kColumns>& d, SharedOperand<std::uint8_t, Major::kK> a,
                         SharedOperand<std::uint8_t, Major::kK> b, bool accumulate, Site = {}) {
  using namespace detail;
  Wgmma<kColumns>::template issue<Spelled<kFp8ShapeAndTypes<FormatA, FormatB>>, Spelled<Text{}>>(
      d.registers, a.descriptor, b.descriptor, accumulate);
}

// Byte for byte, the fragment is laid out like a 16-bit one.
template <class FormatA, class FormatB, int kColumns>
TS_DEVICE void wgmma_fp8(Accumulator<kColumns>& d, const Fragment<std::uint8_t>& a,
                         SharedOperand<std::uint8_t, Major::kK> b, bool accumulate, Site = {}) {
  using namespace detail;
  Wgmma<kColumns>::template issue<Spelled<kFp8ShapeAndTypes<FormatA, FormatB>>, Spelled<Text{}>>(
      d.registers, a.registers, b.descriptor, accumulate);
}

// Like `mma`, with A[16, 32] B[32, 16] in bytes: where that has two elements, this has four. It
// needs compute capability 8.9, where the sum keeps fewer bits than fp32.
template <class FormatA, class FormatB, int kColumns>
TS_DEVICE void mma_fp8(Accumulator<kColumns>& d, int first_column, const Array<std::uint32_t, 4>& a,
                       const Array<std::uint32_t, 4>& b, Site = {}) {
  using namespace detail;
  issue_mma<Spelled<kFp8MmaShapeAndTypes<FormatA, FormatB>>>(d.registers + first_column / 2, a, b);
}

// Rounds two numbers to nearest even and saturates; NaN stays NaN. `low` takes the lower address.
template <class Format>
TS_DEVICE std::uint16_t pack_fp8(float low, float high) {
  std::uint16_t pair;
  if constexpr (std::is_same_v<Format, Float8E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<Format, Float8E5M2>);
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two e4m3 numbers as a pair of fp16, exactly. On any card.
TS_DEVICE std::uint32_t unpack_e4m3(std::uint16_t pair) {
  std::uint32_t wide;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
#else
  // One bit further down, the fields read as the number over 256. NaN's carry into the top bit.
  const std::uint32_t spread = __byte_perm(pair, 0, 0x1404);
  const std::uint32_t fields = spread >> 1 & 0x3f803f80U;
  wide = (spread & 0x80008000U) | fields | ((fields + 0x00800080U) & 0x40004000U);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide) : "r"(0x5c005c00U));
#endif
  return wide;
}

}  // namespace tilesieve::hw
