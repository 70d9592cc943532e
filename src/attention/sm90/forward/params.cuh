// What the forward kernel is told: at compile time and at launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/common/results.cuh"
#include "attention/problem.hpp"
#include "attention/quantize/quantized.hpp"
#include "attention/score/pairs.cuh"
#include "attention/score/scale.cuh"
#include "attention/sm90/forward/steps.cuh"
#include "attention/sm90/operands.cuh"
#include "hw/host_or_device.hpp"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

// What a call may ask for beyond plain attention, as bits.
enum Option : std::uint8_t {
  kBias = 1,
  kAlibi = 2,
  kDropout = 4,
  kMaxLogit = 8,
  kSegments = 16,  // see schedule/splits.cuh
  kAllOptions = 31,
};

struct ForwardShape {
  int head_dim;
  int value_dim;
  int keys;             // of a tile
  int math_groups = 2;  // warpgroups, each with 64 rows of a tile
  int query_stages = 2;
  int key_stages = 2;  // and value stages
  int bit_stages = 4;
  int sent_panels = 2;         // of 64 channels, that a warp stages for one store
  int support_registers = 56;  // a thread, in the warpgroup that does no math
  bool queries_in_registers = false;
  int early_keys = 0;  // whose exponentials come before the wait for the last step's PV
  // Steps make their weights first, and ask afterwards whether the shifts may stay.
  bool speculates = false;
  int speculated_early = 0;  // the early keys of such a step
  bool keeps_residual = false;
  // Those that it serves. With any, it also serves calls without a residual.
  std::uint8_t options = 0;
  // Warpgroups that share their rows, because one cannot hold their output.
  int value_parts = 1;
  int blocks = 1;               // that share an SM
  bool values_in_keys = false;  // V is the first channels of K, so one tile serves as both
  int held_slices = 0;          // of 16 channels of Q, where the registers cannot hold all
  bool half_rows = false;       // shared memory holds only half of the rows that wgmma multiplies

  [[nodiscard]] TS_HOST_DEVICE constexpr int multiplied_rows() const {
    return math_groups / value_parts * kWarpgroupRows;
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr int rows() const {
    return multiplied_rows() / (half_rows ? 2 : 1);
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr int part_channels() const {
    return value_dim / value_parts;
  }
};

// Whether the call may have so many items that blocks draw tickets for them. If not, it needs no
// workspace for their counter, which spares a small call an allocation.
inline bool may_draw_tickets(const ForwardProblem& problem, const mask::Tiling& tiling) {
  constexpr int kFewestBlocks = hw::kSimulated ? 0 : 114;  // an H100 PCIe's SMs
  const Extents& size = problem.size;
  return std::int64_t{size.batch} * size.heads / tiling.packing.heads() *
             mask::Plan{.tiling = tiling}.blocks_for(size.q_len) * 2 >
         kFewestBlocks;
}

// Covers the RunningSums of a launch.
constexpr std::size_t running_sums_bytes(const ForwardShape& shape) {
  const int floats = shape.part_channels() / 2 + 8;
  return sizeof(float) * floats * shape.math_groups * hw::kWarpgroupSize * kNominalBlocks;
}

struct ForwardParams {
  InputMaps maps;
  RowMap out_map;
  mask::Plan plan;
  ForwardSchedule schedule;
  RowResults results;
  ScoreScale scale;
  bool starts_early;      // beside the end of the kernel before it
  bool must_ascend;       // through the keys, as a paged call does
  hw::Eviction eviction;  // of keys and values
  int* tickets;           // zero at launch; null if the blocks take the items in rotation
  eight_bit::Quantized quantized;
  PairModifier modifier;
  float* row_maxima;
  Quad* running_sums;  // null unless items are summed by segment
};

}  // namespace tilesieve::attn::sm90
