// float4 and its kin, with CUDA's alignments.
#pragma once

#include "language.h"

#define TS_SIM_VECTORS_BUT_3(name, T)                                           \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define TS_SIM_VECTORS(name, T)  \
  TS_SIM_VECTORS_BUT_3(name, T)  \
  struct name##3 { T x, y, z; }; \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }

TS_SIM_VECTORS(char, signed char)
TS_SIM_VECTORS(uchar, unsigned char)
TS_SIM_VECTORS(short, short)
TS_SIM_VECTORS(ushort, unsigned short)
TS_SIM_VECTORS(int, int)
TS_SIM_VECTORS_BUT_3(uint, unsigned)
TS_SIM_VECTORS(long, long)
TS_SIM_VECTORS(ulong, unsigned long)
TS_SIM_VECTORS(longlong, long long)
TS_SIM_VECTORS(ulonglong, unsigned long long)
TS_SIM_VECTORS(float, float)
TS_SIM_VECTORS(double, double)

constexpr uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
