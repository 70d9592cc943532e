// The three orders in which the backward kernel's math warpgroups can take the stages of a step.
// Each says which shapes it can serve, and what the other roles must know of it. Its loop is in the
// file of its name.
#pragma once

#include <concepts>
#include <type_traits>

#include "attention/common/backward_workspace.cuh"
#include "attention/sm90/operands.cuh"

namespace tilesieve::attn::sm90 {

// A tile's share of dQ is made in square pieces, each of which needs all of dS.
inline constexpr int kPieceSide = 64;

struct BackwardShape {
  int head_dim;
  int value_dim;
  int rows;  // of a tile
  int keys = 128;
  int key_stages = 2;
  int query_stages = 2;
  int d_out_stages = 2;
  int support_registers = 40;
  bool modifies = false;  // it serves score modifiers, and its threads subtract lse and delta

  [[nodiscard]] TS_HOST_DEVICE constexpr int pieces_across() const {
    return ceil_div(head_dim, kPieceSide);
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr int pieces() const {
    return pieces_across() * ceil_div(rows, kPieceSide);
  }
  // Of partial dK and dV, for 64 keys and for all.
  [[nodiscard]] TS_HOST_DEVICE constexpr int panels() const {
    return pieces_across() + ceil_div(value_dim, kPieceSide);
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr int slot_panels() const {
    return keys / kWarpgroupRows * panels();
  }

  // Narrow heads' steps are shorter, while a turn takes as long to pass, and L2 holds more of their
  // rows.
  [[nodiscard]] constexpr TileSpacing spacing() const {
    if (head_dim <= 64) return {.level = 600, .staggered = 264};
    if (head_dim < 128) return {.level = 450, .staggered = 132};
    return {};
  }

  // With a null `memory`, good only for bytes().
  [[nodiscard]] BackwardWorkspace workspace(const ForwardProblem& problem, void* memory) const {
    return {problem, {rows, keys}, problem.size.head_dim, slot_panels(), memory};
  }
};

template <class T>
concept BackwardPipeline = requires {
  { T::kDScoreStages } -> std::convertible_to<int>;
  // Whether the ring of dS orders its writers and readers.
  { T::kUsesDScoreRing } -> std::convertible_to<bool>;
  // Whether dK's product reads dS from registers, which then stay taken until it is done.
  { T::kDScoresInRegisters } -> std::convertible_to<bool>;
  // Whether an item's dK and dV reach the writer before its last piece of dQ.
  { T::kKeyGradientsFirst } -> std::convertible_to<bool>;
  // Whether one warpgroup makes P and dV of all keys, and the other dS and dK.
  { T::kSplitsProducts } -> std::convertible_to<bool>;
};

// A step's dQ is made one step late, so that neither warpgroup waits for the other's dS.
template <BackwardShape kShape>
struct DeferredDq {
  static_assert(kShape.pieces() == kBackwardGroups, "a burst has room for one piece");
  static_assert(kShape.keys == kBackwardGroups * kWarpgroupRows);
  static_assert(kShape.key_stages >= 2, "an item's last dQ needs its keys during the next item");
  static_assert(kShape.query_stages >= 2, "the warpgroups are up to a step apart");

  static constexpr int kDScoreStages = 2;
  // The warpgroups' turns order them.
  static constexpr bool kUsesDScoreRing = false;
  static constexpr bool kDScoresInRegisters = true;
  static constexpr bool kKeyGradientsFirst = true;
  static constexpr bool kSplitsProducts = false;
};

// The first warpgroup makes two pieces of dQ, and the second one.
template <BackwardShape kShape>
struct UnevenDq {
  static_assert(kShape.pieces() == kBackwardGroups + 1);
  static_assert(kShape.keys == kBackwardGroups * kWarpgroupRows);

  static constexpr int kDScoreStages = 1;
  static constexpr bool kUsesDScoreRing = true;
  static constexpr bool kDScoresInRegisters = false;  // the second piece takes them
  static constexpr bool kKeyGradientsFirst = false;
  static constexpr bool kSplitsProducts = false;
};

// One warpgroup cannot hold both dK and dV.
template <BackwardShape kShape>
struct SplitProducts {
  static_assert(kShape.pieces() == 2 * kBackwardGroups, "each warpgroup makes two pieces");
  static_assert(kShape.keys == kWarpgroupRows, "both warpgroups work on the same keys");

  static constexpr int kDScoreStages = 1;
  static constexpr bool kUsesDScoreRing = true;
  static constexpr bool kDScoresInRegisters = true;
  static constexpr bool kKeyGradientsFirst = false;
  static constexpr bool kSplitsProducts = true;
};

template <BackwardShape kShape>
using PipelineFor = std::conditional_t<
    kShape.keys == kWarpgroupRows, SplitProducts<kShape>,
    std::conditional_t<kShape.pieces() == kBackwardGroups, DeferredDq<kShape>, UnevenDq<kShape>>>;

}  // namespace tilesieve::attn::sm90
