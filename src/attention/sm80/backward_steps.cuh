// What the backward kernel is told, and how it finds its steps.
#pragma once

#include <cstdint>

#include "attention/common/backward_workspace.cuh"
#include "attention/schedule/row_walk.cuh"
#include "attention/score/pairs.cuh"
#include "attention/score/scale.cuh"
#include "attention/work.cuh"

namespace tilesieve::attn::sm80 {

struct BackwardParams {
  Operand q, k, v, d_out, d_q, d_k, d_v;
  mask::Plan plan;
  Extents size;
  ScoreScale scale;
  float gradient_scale;
  BackwardWorkspace workspace;
  BackwardSchedule schedule;
  PairModifier modifier;
};

// An item and its live steps, which one warp lists a little ahead. They are kept here, and read
// again at each use, because the main loop has no registers to spare.
class StepList {
 public:
  [[nodiscard]] TS_DEVICE RowWalk walk(hw::Site site = {}) const {
    return hw::load_shared<RowWalk>(hw::address_of(walk_), site);
  }

  [[nodiscard]] TS_DEVICE BackwardStep at(unsigned index, hw::Site site = {}) const {
    return hw::load_shared<BackwardStep>(hw::address_of(slots_[index % kKept].step), site);
  }

 private:
  friend class StepFinder;
  // Listed at once. Three more are still in use then, and shared memory has no room beyond that.
  static constexpr int kAtOnce = 12;
  static constexpr int kKept = kAtOnce + 4;  // whole rows of banks, so that wrapping is no conflict

  // Not in registers, since the main loop has none to spare.
  struct Progress {
    int classified;
    int listed;
  };

  hw::Shared<RowWalk> walk_;
  hw::Shared<Progress> progress_;
  struct Slot {
    hw::Shared<BackwardStep> step;
    hw::Shared<hw::Vector<int, 4>> padding;  // so that eight lanes store to different banks
  };
  Slot slots_[kKept];
};

// For a whole warp. A lane classifies a pair of a row block and a query head.
class StepFinder {
 public:
  // Takes the next ticket. If there is none, the item has no keys.
  static TS_DEVICE void start(const BackwardParams& params, StepList& list) {
    const BackwardOrder* const order = params.workspace.order();
    const int ticket = hw::shuffle(draw_ticket(params.workspace.tickets()), 0);
    RowWalk walk;
    if (ticket < hw::load_global(&order->all.tickets))
      walk = {params.plan, params.schedule, order, ticket};
    if (hw::lane_index() != 0) return;
    hw::store_shared(hw::address_of(list.walk_), walk);
    hw::store_shared(hw::address_of(list.progress_), StepList::Progress{});
  }

  // Lists the steps up to `index`, or to the end.
  static TS_DEVICE void list_up_to(int index, const BackwardParams& params, StepList& list) {
    const auto set = [&](unsigned position, const BackwardStep& step) {
      hw::store_shared(hw::address_of(list.slots_[position % StepList::kKept].step), step);
    };
    auto [classified, listed] = hw::load_shared<StepList::Progress>(hw::address_of(list.progress_));
    if (listed > index) return;
    do {
      const int lane = late_lane();
      const RowWalk walk = list.walk();
      if (classified >= walk.step_count()) {
        if (lane == 0) set(listed, {.flags = {StepFlags::kStop}});
        listed = INT32_MAX;
        break;
      }
      const int left = min_of(walk.step_count() - classified, StepList::kAtOnce);
      const BackwardStep step =
          walk.step(params.plan, params.size, params.workspace.slabs_per_head(),
                    classified + min_of(lane, left - 1));
      const bool live = lane < left && BackwardStep::has_share(step.flags);
      const std::uint32_t lanes = hw::ballot(live);
      if (live) set(listed + hw::count_bits(lanes & ~hw::ones_from(lane)), step);
      listed += hw::count_bits(lanes);
      classified += left;
    } while (listed <= index);
    hw::sync_warp();
    if (late_lane() == 0)
      hw::store_shared(hw::address_of(list.progress_), StepList::Progress{classified, listed});
  }
};

}  // namespace tilesieve::attn::sm80
