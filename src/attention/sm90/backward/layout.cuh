// What the roles of the backward kernel share: its shape, parameters and shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/common/backward_workspace.cuh"
#include "attention/common/scores.cuh"
#include "attention/common/store_rows.cuh"
#include "attention/problem.hpp"
#include "attention/sm90/operands.cuh"
#include "attention/sm90/step_queue.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

struct BackwardShape {
  int head_dim;
  int value_dim;
  int rows;        // of a tile
  int keys = 128;  // 128: a math warpgroup takes half the keys. 64: one makes dV, the other dK.
  int key_stages = 2;
  int query_stages = 2;
  int d_out_stages = 2;
  int support_registers = 40;
};

// A work item is one key tile of one KV head; a step is one block of rows of one query head.
struct alignas(16) BackwardStep {
  // What becomes of the step's share of dQ. With neither bit set, it is added to the running sum.
  static constexpr std::uint32_t kCloses = StepFlags::kFirstFree;  // the last: round and store dQ
  static constexpr std::uint32_t kNoShare = 2 * kCloses;           // the tile is empty
  static constexpr std::uint32_t kFollows = 4 * kCloses;           // there is a running sum
  static constexpr int kCutsShift = 8;                             // of a partial tile's mask::Cuts

  // The math warps read these four alone.
  StepFlags flags;
  int row_block;
  int key_tile;
  int mask_slice;

  int batch;
  int head;
  int kv_head;
  int turn;  // 1 + the key tile whose share comes just before

  static TS_DEVICE bool closes(StepFlags flags) { return (flags.bits & kCloses) != 0; }
  static TS_DEVICE bool adds(StepFlags flags) { return (flags.bits & (kCloses | kNoShare)) == 0; }
  static TS_DEVICE bool has_share(StepFlags flags) { return (flags.bits & kNoShare) == 0; }
  static TS_DEVICE bool follows(StepFlags flags) { return (flags.bits & kFollows) != 0; }
  TS_DEVICE void set(mask::Cuts cuts) { flags.bits |= cuts.bits << kCutsShift; }
  [[nodiscard]] TS_DEVICE mask::Cuts cuts() const { return {flags.bits >> kCutsShift}; }
  [[nodiscard]] TS_DEVICE bool closes() const { return closes(flags); }
  [[nodiscard]] TS_DEVICE bool adds() const { return adds(flags); }
  [[nodiscard]] TS_DEVICE bool follows() const { return follows(flags); }
};

using Quad = hw::Vector<float, 4>;

inline constexpr int kBackwardQueueDepth = 8;

struct BackwardParams {
  InputMaps maps;
  hw::TensorMap d_out_map, d_q_map, d_k_map, d_v_map;
  mask::Plan plan;
  Extents size;
  ScoreScale scale;
  float gradient_scale;
  BackwardWorkspace workspace;
  int items;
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
  static constexpr int kMathWarps = kBackwardGroups * hw::kWarpsPerWarpgroup;
  static constexpr int kSupportRegisters = kShape.support_registers;
  static constexpr int kMathRegisters = (504 - kSupportRegisters) / kBackwardGroups;

  // Where one warpgroup cannot hold both dK and dV, the first makes P and dV, and the second dS and
  // dK.
  static constexpr bool kSplitProducts = kKeys == kWarpgroupRows;
  static_assert(kSplitProducts || kKeys == kBackwardGroups * kWarpgroupRows);
  static TS_DEVICE int first_key_of(int group) {
    return kSplitProducts ? 0 : group * kWarpgroupRows;
  }

  // A tile's share of dQ is made in square pieces, which the warpgroups take in turn.
  static constexpr int kPieceSide = 64;
  static constexpr int kPiecesAcross = kHeadDim / kPieceSide;
  static constexpr int kPieces = kPiecesAcross * ceil_div(kRows, kPieceSide);
  static_assert(kPieces >= kBackwardGroups && kRows % kWarpRows == 0);
  // Whether a step's dQ is made one step late, so that neither warpgroup waits for the other's dS.
  static constexpr bool kLateShares = kPieces == kBackwardGroups && kKeyStages > 1;
  static constexpr bool kOddPiece = kPieces == kBackwardGroups + 1;
  static constexpr int kDScoreStages = kLateShares ? 2 : 1;
  static TS_DEVICE int piece_row(int piece) { return piece / kPiecesAcross * kPieceSide; }
  static TS_DEVICE int piece_column(int piece) { return piece % kPiecesAcross * kPieceSide; }

  using QueryTile = hw::Tile<Element, kRows, kHeadDim>;
  using DOutTile = hw::Tile<Element, kRows, kValueDim>;
  using KeyTile = hw::Tile<Element, kKeys, kHeadDim>;
  // Each warpgroup's values are loaded apart, as soon as it is done with the item before.
  using ValueTile = hw::Tile<Element, kWarpgroupRows, kValueDim>;
  static constexpr int kValueTiles = kKeys / kWarpgroupRows;

  // All that a warpgroup makes leaves through its tray, one load at a time: a piece of dQ, of which
  // each warp has a slab, or two panels of dK or dV.
  static constexpr int kTrayPanels = 2;
  static constexpr int kSlabRows = kTrayPanels * kWarpRows;
  static constexpr int kSlabBytes = kWarpRows * kPieceSide * sizeof(float);
  using KeyPanel = hw::Tile<Element, kWarpgroupRows, kStagedColumns>;
  using Tray = hw::Tile<Element, kTrayPanels * kWarpgroupRows, kStagedColumns>;
  static_assert(Tray::kBytes == hw::kWarpsPerWarpgroup * kSlabBytes);

  // With split products, P goes from each thread of one warpgroup to its like in the other.
  struct SharedWeights {
    hw::Shared<Quad> quads[kRows / 8][hw::kWarpgroupSize];
    hw::Barrier written;
  };
  struct Nothing {};
  using Weights = std::conditional_t<kSplitProducts, SharedWeights, Nothing>;

  struct SharedMemory {
    KeyTile keys[kKeyStages];
    ValueTile values[kValueTiles][1];
    QueryTile queries[kQueryStages];
    DOutTile d_outs[kDOutStages];
    hw::Tile<Element, kKeys, round_up(kRows, kPieceSide)> d_scores[kDScoreStages];  // transposed
    Tray trays[kBackwardGroups];
    TermTile<kRows> terms[kQueryStages];  // travel with the queries
    TermPickers pickers;
    Weights weights;

    Queue<BackwardStep, kBackwardQueueDepth> queue;
    hw::Ring<kKeyStages> key_ring;
    hw::Ring<1> value_ring[kValueTiles];
    hw::Ring<kQueryStages> query_ring;
    hw::Ring<kDOutStages> d_out_ring;
    hw::Ring<kDScoreStages> d_score_ring;  // the math warps both fill and read it
    hw::Ring<1> tray_ring[kBackwardGroups];
    hw::Barrier sum_loaded[kBackwardGroups];  // the running sum has reached the tray

    TS_DEVICE void init_barriers() {
      queue.ring.init(1, 1 + kBackwardGroups + kMathWarps);
      key_ring.init(1, kMathWarps);
      for (auto& ring : value_ring) ring.init(1, hw::kWarpsPerWarpgroup);
      query_ring.init(1, kMathWarps);
      d_out_ring.init(1, kMathWarps);
      d_score_ring.init(kKeys / kWarpRows, kMathWarps);
      if constexpr (kSplitProducts) hw::init_barrier(weights.written, hw::kWarpgroupSize);
      for (int group = 0; group < kBackwardGroups; ++group) {
        tray_ring[group].init(hw::kWarpsPerWarpgroup, 1);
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
    return B::kLateShares ? hw::opaque(lane_) & (hw::kWarpSize - 1) : late_lane();
  }
  [[nodiscard]] TS_DEVICE int group() const { return index_ / hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int in_group() const { return index_ % hw::kWarpsPerWarpgroup; }
  [[nodiscard]] TS_DEVICE int first_key() const {
    return B::first_key_of(group()) + in_group() * kWarpRows;
  }

 private:
  int index_;
  // Through a shuffle, or ptxas would read the slow special register again at each use.
  int lane_ = hw::shuffle_xor(hw::lane_index() ^ 1, 1);
};

}  // namespace tilesieve::attn::sm90
