// Clock stamps for `tilesieve trace`. They exist only in the library built with TILESIEVE_TRACE.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/stages.hpp"

namespace tilesieve::hw {

#ifdef TILESIEVE_TRACE
// Every kernel's second argument.
struct Tracing {
  StampTarget target;

  // The cursor lives in PTX registers that are declared here, once a kernel, and named by every
  // stamp. So no kernel has to pass it around. Other blocks store nothing, but run the same code.
  TS_DEVICE void start() const {
    const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);
    const int room = static_cast<int>(blockIdx.x) == target.block ? WarpStamps::kCapacity - 1 : 0;
    asm volatile(
        ".reg .u64 stamp_end; .reg .s32 stamp_at; mov.u64 stamp_end, %0; mov.s32 stamp_at, %1;" ::
            "l"(target.warps[warp].stamps + room),
        "r"(-4 * room));
  }
};

// Marks the start of a stage in this warp's timeline.
TS_DEVICE void stamp(Stage stage) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 word; .reg .u64 at;"
      " mov.u32 word, %%clock; mad.lo.u32 word, word, 256, %0;"
      " cvt.s64.s32 at, stamp_at; add.u64 at, at, stamp_end; setp.lt.s32 p, stamp_at, 0;"
      " @p st.global.u32 [at], word; add.s32 stamp_at, stamp_at, 4; }" ::"r"(
          static_cast<int>(stage)));
}

// Names this warp's job in timelines, and in the simulator's reports. Before its first stamp.
template <int kLength>
TS_DEVICE void name_role(const char (&name)[kLength]) {
  static_assert(kLength <= WarpStamps::kRoleLength);
  char* end;
  int at;
  asm volatile("mov.u64 %0, stamp_end; mov.s32 %1, stamp_at;" : "=l"(end), "=r"(at));
  if (at == 0) return;
  TS_UNROLL
  for (int i = 0; i < kLength; ++i) end[at - WarpStamps::kRoleLength + i] = name[i];
}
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
