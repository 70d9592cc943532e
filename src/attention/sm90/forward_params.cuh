// What the forward kernel is told: at compile time, at launch, and at each step.
#pragma once

#include "attention/eight_bit/quantised.hpp"
#include "attention/problem.hpp"
#include "attention/sm90/few_queries.cuh"
#include "attention/sm90/operands.cuh"
#include "attention/sm90/scores.cuh"
#include "attention/sm90/step_queue.cuh"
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
  bool waits_late = true;  // for PV: after the exponentials, not before them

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
  int kv_head;
  float key_scale;  // of a quantised tile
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
  int closing_heads;  // see item_of
  int* tickets;       // zero at launch; unused if every item has a block
  eight_bit::Quantised quantised;
};

}  // namespace tilesieve::attn::sm90
