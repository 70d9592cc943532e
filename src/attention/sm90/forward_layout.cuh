// What the roles of the forward kernel share: its shape, parameters and shared memory.
#pragma once

#include "attention/problem.hpp"
#include "attention/sm90/few_queries.cuh"
#include "attention/sm90/operands.cuh"
#include "attention/sm90/scores.cuh"
#include "attention/sm90/step_queue.cuh"
#include "attention/sm90/store_rows.cuh"
#include "attention/sm90/tile_bits.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

struct ForwardShape {
  int head_dim;
  int value_dim;
  int keys;             // of a tile
  int math_groups = 2;  // warpgroups, each with 64 rows of a tile
  int query_stages = 2;
  int key_stages = 2;  // and value stages
  int bit_stages = 4;
  int support_registers = 56;  // a thread, in the warpgroup that does no math
  bool queries_in_registers = false;
  bool take_turns = true;
  bool prefetch = true;
  bool hold = true;

  [[nodiscard]] TS_HOST_DEVICE constexpr int rows() const { return math_groups * kWarpgroupRows; }
};

// A work item is one block of rows of one head; a step is one of its key tiles.
struct alignas(16) ForwardStep {
  StepFlags flags;
  int batch;
  int head;
  int first_row;
  int row_count;  // of the tile, packed heads included
  int out_batch;
  int first_key;
  int mask_slice;
};

struct ForwardParams {
  InputMaps maps;
  mask::Plan plan;
  Extents size;
  ScoreScale scale;
  Division division;
  Operand out;
  Operand lse;  // with no data, if it is not wanted
  const float* sinks;
  int items;
  int heads_together;
  int closing_heads;  // see item_of
  int* tickets;       // zero at launch; unused if every item has a block
};

template <class ElementType, ForwardShape kShape>
struct Forward {
  using Element = ElementType;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kMathGroups = kShape.math_groups;
  static constexpr int kMathWarps = kMathGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kMaskWarps = 2;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kKeyStages = kShape.key_stages;
  static constexpr int kBitStages = kShape.bit_stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr bool kTakeTurns = kShape.take_turns;
  static constexpr bool kHold = kShape.hold;
  static constexpr bool kPrefetch = kShape.prefetch;

  // The warpgroups share what they were launched with: 512 registers a thread, less rounding.
  static constexpr int kSupportRegisters = kShape.support_registers;
  static constexpr int kMathRegisters =
      (512 / (kMathGroups + 1) / 8 * 8 * (kMathGroups + 1) - kSupportRegisters) / kMathGroups / 8 *
      8;

  using QueryTile = hw::Tile<Element, kRows, kHeadDim>;
  using KeyTile = hw::Tile<Element, kKeys, kHeadDim>;
  using ValueTile = hw::Tile<Element, kKeys, kValueDim>;
  using Bits = TileBits<kRows, kKeys>;

  struct SharedMemory {
    QueryTile queries[kQueryStages];
    KeyTile keys[kKeyStages];
    ValueTile values[kKeyStages];
    hw::Tile<Element, kRows, kStagedColumns> staging;
    Bits bits[kBitStages];

    StepQueue<ForwardStep> queue;
    hw::Ring<kQueryStages> query_ring;
    hw::Ring<kKeyStages> key_ring;
    hw::Ring<kKeyStages> value_ring;
    hw::Ring<kBitStages> bit_ring;

    TS_DEVICE void init_barriers() {
      queue.ring.init(1, 1 + kMaskWarps + kMathWarps);
      query_ring.init(1, kMathWarps);
      key_ring.init(1, kMathWarps);
      value_ring.init(1, kMathWarps);
      bit_ring.init(kMaskWarps, kMathWarps);
    }
  };
};

}  // namespace tilesieve::attn::sm90
