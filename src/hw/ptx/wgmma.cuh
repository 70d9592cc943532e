// The tensor cores: a warpgroup computes D[64, N] (+)= A[64, 16] B[16, N], asynchronously.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hw/ptx/jitter.cuh"
#include "hw/ptx/wgmma_widths.cuh"
#include "hw/types.hpp"

namespace tilesieve::hw {

// A thread's part of D. Element i lies in row 16 * warp + lane / 4 + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <int kColumns, class Number = float>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  Number registers[kSize];

  TS_DEVICE Number& operator[](int index) { return registers[index]; }
  TS_DEVICE Number operator[](int index) const { return registers[index]; }
};

// A thread's part of A in registers: word i holds what elements 2i and 2i+1 of an Accumulator<16>
// would, so one product's result can feed the next.
template <class Element>
struct Fragment {
  std::uint32_t registers[4];

  TS_DEVICE std::uint32_t& operator[](int index) { return registers[index]; }
  TS_DEVICE std::uint32_t operator[](int index) const { return registers[index]; }
};

namespace detail {

struct Text {
  char characters[64]{};
  int length = 0;

  constexpr Text operator+(const char* more) const {
    Text joined = *this;
    while (*more != '\0') joined.characters[joined.length++] = *more++;
    return joined;
  }
};

// The instruction's text around its operands, for nvcc's "C" constraint.
template <Text kText, class = std::make_integer_sequence<int, kText.length>>
struct Spelled;
template <Text kText, int... kIndex>
struct Spelled<kText, std::integer_sequence<int, kIndex...>> {
  static constexpr char kValue[] = {kText.characters[kIndex]..., '\0'};
};

template <class Element>
inline constexpr Text kShapeAndTypes =
    Text{} + (std::is_same_v<Element, BFloat16> ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16");

template <Major... kMajors>
inline constexpr Text kTransposes = (Text{} + ... + (kMajors == Major::kMN ? ", 1" : ", 0"));

template <int kColumns>
struct Wgmma;

#define TS_DEFINE_WGMMA(N, i0, i1, i2, i3, i4, i5, i6, i7)                                         \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <class Types, class Tail>                                                             \
    static TS_DEVICE void issue(float (&d)[(N) / 2], std::uint64_t a, std::uint64_t b, int add) {  \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0                                          \
                   ", 0;"                                                                          \
                   " wgmma.mma_async.sync.aligned.m64n" #N "%" #i1 " {" TS_REGISTERS_##N           \
                   "},"                                                                            \
                   " %" #i4 ", %" #i2 ", p, 1, 1%" #i3 "; }"                                       \
                   : TS_OPERANDS_##N("+f", d)                                                      \
                   : "r"(add), "C"(Types::kValue), "l"(b), "C"(Tail::kValue), "l"(a));             \
    }                                                                                              \
    template <class Types, class Tail>                                                             \
    static TS_DEVICE void issue(float (&d)[(N) / 2], const std::uint32_t (&a)[4], std::uint64_t b, \
                                int add) {                                                         \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0                                          \
                   ", 0;"                                                                          \
                   " wgmma.mma_async.sync.aligned.m64n" #N "%" #i1 " {" TS_REGISTERS_##N           \
                   "},"                                                                            \
                   " {%" #i4 ", %" #i5 ", %" #i6 ", %" #i7 "}, %" #i2 ", p, 1, 1%" #i3 "; }"       \
                   : TS_OPERANDS_##N("+f", d)                                                      \
                   : "r"(add), "C"(Types::kValue), "l"(b), "C"(Tail::kValue), "r"(a[0]),           \
                     "r"(a[1]), "r"(a[2]), "r"(a[3]));                                             \
    }                                                                                              \
  };
TS_FOR_EACH_WGMMA_WIDTH(TS_DEFINE_WGMMA)
#undef TS_DEFINE_WGMMA

// Keeps the compiler from moving arithmetic on these registers across a fence or a wait.
template <int kColumns>
TS_DEVICE void pin(Accumulator<kColumns>& d) {
  TS_UNROLL
  for (int i = 0; i < d.kSize; ++i) asm volatile("" : "+f"(d.registers[i])::"memory");
}

template <int kColumns>
TS_DEVICE void pin(Accumulator<kColumns, int>& d) {
  TS_UNROLL
  for (int i = 0; i < d.kSize; ++i) asm volatile("" : "+r"(d.registers[i])::"memory");
}

template <class Element>
TS_DEVICE void pin(Fragment<Element>& a) {
  TS_UNROLL
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(a.registers[i])::"memory");
}

template <class T, int kSize>
TS_DEVICE void pin(Array<T, kSize>& array) {
  TS_UNROLL
  for (int i = 0; i < kSize; ++i) pin(array[i]);
}

}  // namespace detail

// Without `accumulate`, D's old contents are ignored.
template <int kColumns, class Element, Major kMajorA, Major kMajorB>
TS_DEVICE void wgmma(Accumulator<kColumns>& d, SharedOperand<Element, kMajorA> a,
                     SharedOperand<Element, kMajorB> b, bool accumulate, Site = {}) {
  using namespace detail;
  Wgmma<kColumns>::template issue<Spelled<kShapeAndTypes<Element>>,
                                  Spelled<kTransposes<kMajorA, kMajorB>>>(d.registers, a.descriptor,
                                                                          b.descriptor, accumulate);
}

template <int kColumns, class Element, Major kMajorB>
TS_DEVICE void wgmma(Accumulator<kColumns>& d, const Fragment<Element>& a,
                     SharedOperand<Element, kMajorB> b, bool accumulate, Site = {}) {
  using namespace detail;
  Wgmma<kColumns>::template issue<Spelled<kShapeAndTypes<Element>>, Spelled<kTransposes<kMajorB>>>(
      d.registers, a.registers, b.descriptor, accumulate);
}

// Comes before the first wgmma on registers that ordinary code has touched.
TS_DEVICE void wgmma_fence(Site = {}) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of this warp's wgmmas.
TS_DEVICE void wgmma_commit(Site = {}) {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// All but the newest kPending groups have finished this warp's 16 rows.
template <int kPending>
TS_DEVICE void wgmma_wait(Site = {}) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  detail::jitter();
}

// The compiler does not know that wgmma is asynchronous. Pin its accumulators and fragments (or
// arrays of them) before the fence and after the wait. This emits no instruction.
template <class... Registers>
TS_DEVICE void pin(Registers&... registers) {
  (detail::pin(registers), ...);
}

}  // namespace tilesieve::hw
