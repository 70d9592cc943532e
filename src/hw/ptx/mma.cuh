// The tensor cores as a single warp drives them, on operands in its registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hw/ptx/wgmma.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {
namespace detail {

template <class Element>
inline constexpr Text kMmaShapeAndTypes =
    Text{} + "k16.row.col.f32" + (std::is_same_v<Element, BFloat16> ? ".bf16.bf16" : ".f16.f16");

// Two instructions, for eight columns each.
template <class ShapeAndTypes, class A>
TS_DEVICE void issue_mma(float* d, const A& a, const Array<std::uint32_t, 4>& b) {
  TS_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* const sums = d + 4 * half;
    asm volatile(
        "mma.sync.aligned.m16n8%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]),
          "C"(ShapeAndTypes::kValue));
  }
}

}  // namespace detail

// The 16 columns of D from `first_column` += A[16, 16] B[16, 16]. Accumulator and Fragment are laid
// out as for a wgmma's first warp. Word w of `b` holds, of B's column 8 * (w / 2) + lane / 4, the
// two rows from 8 * (w % 2) + 2 * (lane % 4).
template <int kColumns, class Element>
TS_DEVICE void mma(Accumulator<kColumns>& d, int first_column, const Fragment<Element>& a,
                   const Array<std::uint32_t, 4>& b, Site = {}) {
  using namespace detail;
  issue_mma<Spelled<kMmaShapeAndTypes<Element>>>(d.registers + first_column / 2, a, b);
}

}  // namespace tilesieve::hw
