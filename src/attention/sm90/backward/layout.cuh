// What the roles of the backward kernel share: its shape, parameters and shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/common/backward_workspace.cuh"
#include "attention/common/store_rows.cuh"
#include "attention/fragments.cuh"
#include "attention/problem.hpp"
#include "attention/schedule/row_walk.cuh"
#include "attention/score/pairs.cuh"
#include "attention/score/scale.cuh"
#include "attention/sm90/backward/pipelines.cuh"
#include "attention/sm90/operands.cuh"
#include "attention/sm90/step_queue.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

inline constexpr int kBackwardQueueDepth = 8;

struct BackwardParams {
  InputMaps maps;
  RowMap d_out_map, d_q_map, d_k_map, d_v_map;
  mask::Plan plan;
  Extents size;
  int group;  // of query heads
  ScoreScale scale;
  float gradient_scale;
  BackwardWorkspace workspace;
  BackwardSchedule schedule;
  PairModifier modifier;
};

template <class ElementType, BackwardShape kShape>
struct Backward {
  using Element = ElementType;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kRows = kShape.rows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kKeyStages = kShape.key_stages;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kDOutStages = kShape.d_out_stages;
  static constexpr bool kModifies = kShape.modifies;
  static constexpr int kMathWarps = kBackwardGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kSupportRegisters = kShape.support_registers;
  static constexpr int kMathRegisters = (504 - kSupportRegisters) / kBackwardGroups;

  using Pipeline = PipelineFor<kShape>;
  static_assert(BackwardPipeline<Pipeline>);
  static_assert(kHeadDim % kProductDepth == 0 && kValueDim % kProductDepth == 0);
  static_assert(kRows % kWarpRows == 0 && kRows < 256 && kKeys < 256, "a step has a byte for each");
  static_assert(kSupportRegisters % 8 == 0 && kMathRegisters % 8 == 0, "as setmaxnreg asks");

  static TS_DEVICE int first_key_of(int group) {
    return Pipeline::kSplitsProducts ? 0 : group * kWarpgroupRows;
  }

  // The warpgroups take the pieces of dQ in turn.
  static constexpr int kPiecesAcross = kShape.pieces_across();
  static constexpr int kPieces = kShape.pieces();
  static constexpr int kPanels = kShape.panels();
  static constexpr int kSlotPanels = kShape.slot_panels();
  static constexpr int kDScoreStages = Pipeline::kDScoreStages;
  static TS_DEVICE int piece_row(int piece) { return piece / kPiecesAcross * kPieceSide; }
  static TS_DEVICE int piece_column(int piece) { return piece % kPiecesAcross * kPieceSide; }
  // At head dims between two panels, the second warpgroup's piece is narrow.
  static constexpr int kLastPieceColumns = kHeadDim - (kPiecesAcross - 1) * kPieceSide;
  static_assert(kLastPieceColumns == kPieceSide || kPiecesAcross == kBackwardGroups);
  static TS_DEVICE int share_columns(int group) {
    return group == 0 ? kPieceSide : kLastPieceColumns;
  }

  using QueryTile = hw::Tile<Element, kRows, in_panels(kHeadDim)>;
  using DOutTile = hw::Tile<Element, kRows, in_panels(kValueDim)>;
  using KeyTile = hw::Tile<Element, kKeys, in_panels(kHeadDim)>;
  // Each warpgroup's values are loaded apart, as soon as it is done with the item before.
  using ValueTile = hw::Tile<Element, kWarpgroupRows, in_panels(kValueDim)>;
  static constexpr int kValueTiles = kKeys / kWarpgroupRows;

  // All that a warpgroup makes leaves through its staging buffer, one load at a time: a piece of
  // dQ, of which each warp has a slab, or two panels of dK or dV.
  static constexpr int kStagingPanels = 2;
  static constexpr int kSlabRows = kStagingPanels * kWarpRows;
  static constexpr int kColumnBytes = kWarpRows * sizeof(float);  // of a slab
  static constexpr int kSlabBytes = kPieceSide * kColumnBytes;
  using KeyPanel = hw::Tile<Element, kWarpgroupRows, kStagedColumns>;
  using Staging = hw::Tile<Element, kStagingPanels * kWarpgroupRows, kStagedColumns>;
  static_assert(Staging::kBytes == hw::kWarpsPerWarpgroup * kSlabBytes);
  static_assert(Staging::kBytes == kPartialPanelFloats * sizeof(float));

  // With split products, P goes from each thread of one warpgroup to its like in the other.
  struct SharedWeights {
    hw::Shared<Quad> quads[kRows / 8][hw::kWarpgroupSize];
    hw::Barrier written;
  };
  struct Nothing {};
  using Weights = std::conditional_t<Pipeline::kSplitsProducts, SharedWeights, Nothing>;

  struct SharedMemory {
    KeyTile keys[kKeyStages];
    ValueTile values[kValueTiles][1];
    QueryTile queries[kQueryStages];
    DOutTile d_outs[kDOutStages];
    hw::Tile<Element, kKeys, round_up(kRows, kPieceSide)> d_scores[kDScoreStages];  // transposed
    Staging staging[kBackwardGroups];
    TermTile<kRows> terms[kQueryStages];  // or RowNumbers; they travel with the queries
    TermPickers pickers;
    Weights weights;

    Queue<BackwardStep, kBackwardQueueDepth> queue;
    hw::Ring<kKeyStages> key_ring;
    hw::Ring<1> value_ring[kValueTiles];
    hw::Ring<kQueryStages> query_ring;
    hw::Ring<kDOutStages> d_out_ring;
    hw::Ring<kDScoreStages> d_score_ring;  // the math warps both fill and read it
    hw::Ring<1> staging_ring[kBackwardGroups];
    hw::Barrier sum_loaded[kBackwardGroups];  // the running sum has reached the staging buffer

    TS_DEVICE void init_barriers() {
      queue.ring.init(1, 1 + kBackwardGroups + kMathWarps);
      key_ring.init(1, kMathWarps);
      for (auto& ring : value_ring) ring.init(1, hw::kWarpsPerWarpgroup);
      query_ring.init(1, kMathWarps);
      d_out_ring.init(1, kMathWarps);
      d_score_ring.init(kKeys / kWarpRows, kMathWarps);
      if constexpr (Pipeline::kSplitsProducts)
        hw::init_barrier(weights.written, hw::kWarpgroupSize);
      for (int group = 0; group < kBackwardGroups; ++group) {
        staging_ring[group].init(hw::kWarpsPerWarpgroup, 1);
        hw::init_barrier(sum_loaded[group], 1);
      }
    }
  };
};

// Where a math warp stands in its block.
template <class B>
class MathWarp {
 public:
  // `index` counts through the math warps.
  TS_DEVICE explicit MathWarp(int index) : index_(index) {}

  [[nodiscard]] TS_DEVICE int lane() const {
    return kKeepsLane ? hw::opaque(lane_) & (hw::kWarpSize - 1) : late_lane();
  }
  [[nodiscard]] TS_DEVICE int group() const { return index_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int in_group() const { return index_ % hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_key() const {
    return B::first_key_of(group()) + in_group() * kWarpRows;
  }

 private:
  // Other shapes have no register to keep it in.
  static constexpr bool kKeepsLane = B::kPieces == kBackwardGroups && B::kRows < 128;

  int index_;
  // Through a shuffle, or ptxas would read the slow special register again at each use.
  int lane_ = hw::shuffle_xor(hw::lane_index() ^ 1, 1);
};

}  // namespace tilesieve::attn::sm90
