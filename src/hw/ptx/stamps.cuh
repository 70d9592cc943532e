// Clock stamps for `tilesieve trace`. They exist only in the library built with TILESIEVE_TRACE.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/stages.hpp"

namespace tilesieve::hw {

#ifdef TILESIEVE_TRACE
// A thread's cursor lives in a PTX register that Tracing::start declares and every stamp names, so
// no kernel has to pass it around. It points at the last word written, and stops at the end of its
// WarpStamps. Every block stores, so that a call's time shows all that stamps cost.
static_assert(sizeof(WarpStamps) == 0x10000);

// Marks the start of a stage in this warp's timeline.
TS_DEVICE void stamp(Stage stage) {
  asm volatile(
      "{ .reg .u32 word, low, high, last; mov.b64 {low, high}, stamp_at;"
      " or.b32 last, low, 0xfffc; add.u32 low, low, 4; min.u32 low, low, last;"
      " mov.b64 stamp_at, {low, high};"
      " mov.u32 word, %%clock; mad.lo.u32 word, word, 256, %0;"
      " st.global.u32 [stamp_at], word; }" ::"r"(static_cast<int>(stage)));
}

namespace detail {
inline constexpr int kBeforeFirstStamp = WarpStamps::kRoleLength - 4;

TS_DEVICE char* stamp_cursor() {
  char* at = nullptr;
  asm volatile("mov.u64 %0, stamp_at;" : "=l"(at));
  return at;
}
}  // namespace detail

// Names this warp's job in timelines, and in the simulator's reports. Before its first stamp.
template <int kLength>
TS_DEVICE void name_role(const char (&name)[kLength]) {
  static_assert(kLength <= WarpStamps::kRoleLength);
  char* const role = detail::stamp_cursor() - detail::kBeforeFirstStamp;
  TS_UNROLL
  for (int i = 0; i < kLength; ++i) role[i] = name[i];
}

// Every kernel's second argument.
struct Tracing {
  StampTarget target;

  TS_DEVICE void start() const {
    const unsigned slot =
        blockIdx.x == target.block ? 0 : 1 + blockIdx.x % (StampTarget::kSlots - 1);
    const unsigned warp = threadIdx.x / 32;
    char* role = target.warps[slot * StampTarget::kWarps + warp].role;
    asm volatile(
        ".reg .u64 stamp_at; mov.u64 stamp_at, %0;" ::"l"(role + detail::kBeforeFirstStamp));
  }
};
#else
struct Tracing {
  TS_DEVICE void start() const {}
};
TS_DEVICE void stamp(Stage /*stage*/) {}
TS_DEVICE void name_role(const char* /*name*/) {}
#endif

// What this thread's launches pass.
inline thread_local Tracing tracing;

}  // namespace tilesieve::hw
