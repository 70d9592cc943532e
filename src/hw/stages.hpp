// The words of a timeline: what a warp can be doing between two stamps.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tilesieve::hw {

// Waits, then products, then a warp's own work.
enum class Stage : std::uint8_t {
  kEnd,  // of a warp's last stage, which is otherwise left out
  kWaitForStep,
  kWaitForOperands,  // once a step in a math warp, which is how steps are counted
  kWaitForFactors,
  kWaitForReaders,
  kWaitForTurn,
  kWaitForMask,
  kWaitForShare,
  kQk,
  kPv,
  kGradients,
  kKeyGradients,
  kQueryGradients,
  kWeightGradients,
  kProduct,
  kSchedule,
  kLoad,
  kMask,
  kSoftmax,
  kRescale,
  kScoreGradients,
  kAdd,
  kStore,
};

// The library with stamps holds attention in bf16 alone, which halves its build.
#ifdef TILESIEVE_TRACE
inline constexpr bool kTraced = true;
#else
inline constexpr bool kTraced = false;
#endif

// A stamp costs a math warp about 25 cycles, so attention has its finer ones on request.
#ifdef TILESIEVE_TRACE_DETAIL
inline constexpr bool kTracesDetail = true;
#else
inline constexpr bool kTracesDetail = false;
#endif

// A warp that waits for another role is idle. In a product's stage, it issues or awaits that.
inline constexpr auto kStageNames = std::to_array<std::string_view>({
    "end",
    "wait for step",
    "wait for operands",
    "wait for factors",
    "wait for readers",
    "wait for turn",
    "wait for mask",
    "wait for share",
    "QK",
    "PV",
    "dV, dK and dQ",
    "dV and dK",
    "dQ",
    "dP",
    "product",
    "schedule",
    "load",
    "mask",
    "softmax",
    "rescale",
    "dS",
    "add",
    "store",
});
static_assert(kStageNames.size() == static_cast<int>(Stage::kStore) + 1);

// Where one warp of a traced block leaves its stamps: the low 24 bits of the SM's clock, above a
// Stage. Zeroed before the launch, and aligned to its size.
struct WarpStamps {
  static constexpr int kRoleLength = 32;
  static constexpr int kCapacity = 16384 - kRoleLength / 4;

  char role[kRoleLength];
  std::uint32_t stamps[kCapacity];
};

// The traced block has the first slot to itself. The other blocks share the rest, which no one
// reads.
struct StampTarget {
  static constexpr int kWarps = 16;  // the most in a block that stamps
  static constexpr int kSlots = 128;

  WarpStamps* warps = nullptr;  // [kSlots][kWarps]
  unsigned block = 0;
};

}  // namespace tilesieve::hw
