// 8-bit integers: exact products on the tensor cores.
#pragma once

#include <cstdint>

#include "hw/ptx/wgmma.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {

// D[64, 128] (+)= A[64, 32] B[32, 128]. Byte for byte, the fragment is laid out like a 16-bit one.
TS_DEVICE void wgmma(Accumulator<128, int>& d, const Fragment<std::int8_t>& a,
                     SharedOperand<std::int8_t, Major::kK> b, bool accumulate, Site = {}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %69, 0;"
      " wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" TS_REGISTERS_128
      "}, {%64, %65, %66, %67}, %68, p; }"
      : TS_OPERANDS_128("+r", d.registers)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor),
        "r"(static_cast<int>(accumulate)));
}

// D[64, 64] (+)= A[64, 32] B[32, 64].
TS_DEVICE void wgmma(Accumulator<64, int>& d, SharedOperand<std::int8_t, Major::kK> a,
                     SharedOperand<std::int8_t, Major::kK> b, bool accumulate, Site = {}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0;"
      " wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" TS_REGISTERS_64 "}, %32, %33, p; }"
      : TS_OPERANDS_64("+r", d.registers)
      : "l"(a.descriptor), "l"(b.descriptor), "r"(static_cast<int>(accumulate)));
}

// D[64, N] = the bits of the floats A[64, 16] B[16, N], for later products to add to.
template <int kColumns>
TS_DEVICE void wgmma_as_bits(Accumulator<kColumns, int>& d, SharedOperand<BFloat16, Major::kK> a,
                             SharedOperand<BFloat16, Major::kK> b, Site = {}) {
  if constexpr (kColumns == 128) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" TS_REGISTERS_128
                 "}, %64, %65, 0, 1, 1, 0, 0;"
                 : TS_OPERANDS_128("=r", d.registers)
                 : "l"(a.descriptor), "l"(b.descriptor));
  } else {
    static_assert(kColumns == 64);
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TS_REGISTERS_64
                 "}, %32, %33, 0, 1, 1, 0, 0;"
                 : TS_OPERANDS_64("=r", d.registers)
                 : "l"(a.descriptor), "l"(b.descriptor));
  }
}

}  // namespace tilesieve::hw
