// Inline PTX must name every register, so each width of wgmma needs operand lists of its own.
// A width's lists extend those of the one before it.
#pragma once

// clang-format off
#define TS_REGISTERS_8 "%0, %1, %2, %3"
#define TS_REGISTERS_16 TS_REGISTERS_8 ", %4, %5, %6, %7"
#define TS_REGISTERS_32 TS_REGISTERS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TS_REGISTERS_48 TS_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TS_REGISTERS_64 TS_REGISTERS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TS_REGISTERS_72 TS_REGISTERS_64 ", %32, %33, %34, %35"
#define TS_REGISTERS_80 TS_REGISTERS_72 ", %36, %37, %38, %39"
#define TS_REGISTERS_96 TS_REGISTERS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TS_REGISTERS_112 TS_REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TS_REGISTERS_128 TS_REGISTERS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TS_REGISTERS_136 TS_REGISTERS_128 ", %64, %65, %66, %67"
#define TS_REGISTERS_144 TS_REGISTERS_136 ", %68, %69, %70, %71"
#define TS_REGISTERS_160 TS_REGISTERS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TS_REGISTERS_176 TS_REGISTERS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TS_REGISTERS_192 TS_REGISTERS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TS_REGISTERS_208 TS_REGISTERS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TS_REGISTERS_224 TS_REGISTERS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TS_REGISTERS_240 TS_REGISTERS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TS_REGISTERS_256 TS_REGISTERS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// `c` is the registers' constraint.
#define TS_FOUR(c, d, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define TS_OPERANDS_8(c, d) TS_FOUR(c, d, 0)
#define TS_OPERANDS_16(c, d) TS_OPERANDS_8(c, d), TS_FOUR(c, d, 4)
#define TS_OPERANDS_32(c, d) TS_OPERANDS_16(c, d), TS_FOUR(c, d, 8), TS_FOUR(c, d, 12)
#define TS_OPERANDS_48(c, d) TS_OPERANDS_32(c, d), TS_FOUR(c, d, 16), TS_FOUR(c, d, 20)
#define TS_OPERANDS_64(c, d) TS_OPERANDS_48(c, d), TS_FOUR(c, d, 24), TS_FOUR(c, d, 28)
#define TS_OPERANDS_72(c, d) TS_OPERANDS_64(c, d), TS_FOUR(c, d, 32)
#define TS_OPERANDS_80(c, d) TS_OPERANDS_72(c, d), TS_FOUR(c, d, 36)
#define TS_OPERANDS_96(c, d) TS_OPERANDS_80(c, d), TS_FOUR(c, d, 40), TS_FOUR(c, d, 44)
#define TS_OPERANDS_112(c, d) TS_OPERANDS_96(c, d), TS_FOUR(c, d, 48), TS_FOUR(c, d, 52)
#define TS_OPERANDS_128(c, d) TS_OPERANDS_112(c, d), TS_FOUR(c, d, 56), TS_FOUR(c, d, 60)
#define TS_OPERANDS_136(c, d) TS_OPERANDS_128(c, d), TS_FOUR(c, d, 64)
#define TS_OPERANDS_144(c, d) TS_OPERANDS_136(c, d), TS_FOUR(c, d, 68)
#define TS_OPERANDS_160(c, d) TS_OPERANDS_144(c, d), TS_FOUR(c, d, 72), TS_FOUR(c, d, 76)
#define TS_OPERANDS_176(c, d) TS_OPERANDS_160(c, d), TS_FOUR(c, d, 80), TS_FOUR(c, d, 84)
#define TS_OPERANDS_192(c, d) TS_OPERANDS_176(c, d), TS_FOUR(c, d, 88), TS_FOUR(c, d, 92)
#define TS_OPERANDS_208(c, d) TS_OPERANDS_192(c, d), TS_FOUR(c, d, 96), TS_FOUR(c, d, 100)
#define TS_OPERANDS_224(c, d) TS_OPERANDS_208(c, d), TS_FOUR(c, d, 104), TS_FOUR(c, d, 108)
#define TS_OPERANDS_240(c, d) TS_OPERANDS_224(c, d), TS_FOUR(c, d, 112), TS_FOUR(c, d, 116)
#define TS_OPERANDS_256(c, d) TS_OPERANDS_240(c, d), TS_FOUR(c, d, 120), TS_FOUR(c, d, 124)

// Each width, then the numbers of the eight operands that follow its accumulators.
#define TS_FOR_EACH_WGMMA_WIDTH(X) \
  X(8, 4, 5, 6, 7, 8, 9, 10, 11) \
  X(16, 8, 9, 10, 11, 12, 13, 14, 15) \
  X(32, 16, 17, 18, 19, 20, 21, 22, 23) \
  X(48, 24, 25, 26, 27, 28, 29, 30, 31) \
  X(64, 32, 33, 34, 35, 36, 37, 38, 39) \
  X(72, 36, 37, 38, 39, 40, 41, 42, 43) \
  X(80, 40, 41, 42, 43, 44, 45, 46, 47) \
  X(96, 48, 49, 50, 51, 52, 53, 54, 55) \
  X(112, 56, 57, 58, 59, 60, 61, 62, 63) \
  X(128, 64, 65, 66, 67, 68, 69, 70, 71) \
  X(136, 68, 69, 70, 71, 72, 73, 74, 75) \
  X(144, 72, 73, 74, 75, 76, 77, 78, 79) \
  X(160, 80, 81, 82, 83, 84, 85, 86, 87) \
  X(176, 88, 89, 90, 91, 92, 93, 94, 95) \
  X(192, 96, 97, 98, 99, 100, 101, 102, 103) \
  X(208, 104, 105, 106, 107, 108, 109, 110, 111) \
  X(224, 112, 113, 114, 115, 116, 117, 118, 119) \
  X(240, 120, 121, 122, 123, 124, 125, 126, 127) \
  X(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on
