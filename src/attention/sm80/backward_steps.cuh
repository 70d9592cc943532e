// What the backward kernel is told, and how it finds its steps. A work item is one key tile of one
// KV head; a step is one block of rows of one query head.
#pragma once

#include <cstdint>
#include <limits>

#include "attention/common/backward_order.cuh"
#include "attention/common/backward_workspace.cuh"
#include "attention/common/scores.cuh"
#include "attention/common/work.cuh"

namespace tilesieve::attn::sm80 {

struct BackwardParams {
  Operand q, k, v, d_out, d_q, d_k, d_v;
  mask::Plan plan;
  Extents size;
  ScoreScale scale;
  float gradient_scale;
  BackwardWorkspace workspace;
};

struct alignas(16) BackwardStep {
  static constexpr int kPartial = 1;
  static constexpr int kCloses = 2;  // its share of dQ is the last
  static constexpr int kTurnShift = 2;

  int row_block;  // negative after the last step
  int head;
  int code;
  int mask_slice;

  [[nodiscard]] TS_DEVICE bool exists() const { return row_block >= 0; }
  [[nodiscard]] TS_DEVICE bool partial() const { return (code & kPartial) != 0; }
  [[nodiscard]] TS_DEVICE bool closes() const { return (code & kCloses) != 0; }
  // 1 + the key tile whose share of dQ comes just before, or 0 if this is the first.
  [[nodiscard]] TS_DEVICE int turn() const { return code >> kTurnShift; }
  [[nodiscard]] TS_DEVICE bool follows() const { return turn() != 0; }
};

// An item's live steps, which one warp writes a little ahead. They are kept here, and read again at
// each use, because the main loop has no registers to spare.
class StepList {
 public:
  [[nodiscard]] TS_DEVICE BackwardStep at(unsigned index, hw::Site site = {}) const {
    return hw::load_shared<BackwardStep>(hw::address_of(steps_[index % kKept]), site);
  }

  TS_DEVICE void set(unsigned index, const BackwardStep& step, hw::Site site = {}) {
    hw::store_shared(hw::address_of(steps_[index % kKept]), step, site);
  }

 private:
  static constexpr int kKept = 2 * hw::kWarpSize;
  hw::Shared<BackwardStep> steps_[kKept];
};

// For a whole warp. A lane classifies a pair of a row block and a head of the group.
class StepFinder {
 public:
  TS_DEVICE void start(const BackwardParams& params, const KeyItem& item) {
    const mask::Range blocks = row_blocks_of(params, item);
    pairs_ = {blocks.begin * params.size.group_size(), blocks.end * params.size.group_size()};
  }

  // Lists the steps up to `index`, or to the end, and at most 31 more.
  TS_DEVICE void list_up_to(int index, const BackwardParams& params, const KeyItem& item,
                            StepList& list) {
    while (listed_ <= index) {
      const int lane = late_lane();
      if (pairs_.empty()) {
        if (lane == 0) list.set(listed_, {.row_block = -1});
        listed_ = kAll;
        return;
      }
      BackwardStep step{};
      const bool live = lane < pairs_.size() && classify(params, item, pairs_.begin + lane, step);
      const std::uint32_t lanes = hw::ballot(live);
      if (live) list.set(listed_ + hw::count_bits(lanes & ~hw::ones_from(lane)), step);
      listed_ += hw::count_bits(lanes);
      pairs_.begin += hw::kWarpSize;
    }
  }

 private:
  // Returns whether the step is live.
  static TS_DEVICE bool classify(const BackwardParams& params, const KeyItem& item, int pair,
                                 BackwardStep& step) {
    const mask::Plan& plan = params.plan;
    const int group = params.size.group_size();
    step.row_block = pair / group;
    step.head = item.kv_head * group + pair % group;
    step.mask_slice = plan.slice_of(item.batch, step.head, params.size.heads);
    const mask::RowBlock block = plan.row_block(step.mask_slice, step.row_block);
    const auto kind = plan.classify(step.mask_slice, plan.rows_of(step.row_block), item.key_tile);
    if (kind == mask::TileClass::kEmpty) return false;
    const int turn = 1 + plan.next_live_tile(step.mask_slice, block, item.key_tile);
    step.code = (kind == mask::TileClass::kPartial ? BackwardStep::kPartial : 0) |
                (item.key_tile == block.key_tiles.begin ? BackwardStep::kCloses : 0) |
                turn << BackwardStep::kTurnShift;
    return true;
  }

  static constexpr int kAll = std::numeric_limits<int>::max();

  mask::Range pairs_{};  // still to be classified
  int listed_ = 0;
};

}  // namespace tilesieve::attn::sm80
