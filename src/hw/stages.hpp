// The words of a timeline: what a warp can be doing between two stamps.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tilesieve::hw {

enum class Stage : std::uint8_t {
  kEnd,  // of a warp's stamps
  kWaitForStep,
  kWaitForOperands,
  kWaitForReaders,
  kWaitForTurn,
  kWaitForMask,
  kWaitForShare,
  kQk,
  kPv,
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

// A warp that waits for another role is idle. In a product's stage, it issues or awaits that.
inline constexpr auto kStageNames = std::to_array<std::string_view>({
    "end",
    "wait for step",
    "wait for operands",
    "wait for readers",
    "wait for turn",
    "wait for mask",
    "wait for share",
    "QK",
    "PV",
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
// Stage. Zeroed before the launch.
struct WarpStamps {
  static constexpr int kRoleLength = 32;
  static constexpr int kCapacity = 16384 - kRoleLength / 4;

  char role[kRoleLength];
  std::uint32_t stamps[kCapacity];
};

struct StampTarget {
  static constexpr int kWarps = 32;

  WarpStamps* warps = nullptr;
  int block = -1;
};

}  // namespace tilesieve::hw
