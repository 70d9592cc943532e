// The order in which a backward item visits its rows and query heads. It fixes the sums of dK and
// dV, and decides how long tiles wait for their turns at dQ.
#pragma once

#include "attention/common/backward_order.cuh"
#include "attention/sm90/backward/layout.cuh"

namespace tilesieve::attn::sm90 {

// The rows that come back to the first key tile after a gap, as a last document does that reads all
// others. Returns the first of them, or 0 if there are none.
TS_DEVICE int first_returning_row(const mask::Plan& plan, int slice) {
  const mask::KeyTileBounds bounds = plan.bounds_of(slice, 0);
  const mask::Range gap = bounds.from_all.first;
  return !gap.empty() && bounds.seen_by.begin < gap.begin && gap.end < bounds.seen_by.end ? gap.end
                                                                                          : 0;
}

// Whether no key tile's rows end before those of the tile before it, as with documents and windows.
TS_DEVICE bool rows_end_in_order(const mask::Plan& plan, int slice) {
  bool descends = false;
  for (int tile = 1 + hw::lane_index(); tile < plan.key_tile_count(); tile += hw::kWarpSize) {
    const mask::Range rows = plan.bounds_of(slice, tile).seen_by;
    descends |= !rows.empty() && rows.end < plan.bounds_of(slice, tile - 1).seen_by.end;
  }
  return !hw::warp_any(descends);
}

class RowWalk {
 public:
  struct Visit {
    int head;
    int row_block;
  };

  // By the whole warp.
  TS_DEVICE RowWalk(const BackwardParams& params, const KeyItem& item)
      : blocks_(row_blocks_of(params, item)) {
    const mask::Plan& plan = params.plan;
    const int group = params.size.group_size();
    const int slice = plan.slice_of(item.batch, item.kv_head * group, params.size.heads);
    const int returning = first_returning_row(plan, slice);
    // Head after head keeps fewer rows in L2. Under other masks, short tiles would wait for long
    // ones.
    head_after_head_ =
        group > 1 && (!plan.has_mask() ||
                      (plan.has_intervals() && plan.band.min_lag >= plan.q_len - plan.kv_len &&
                       returning == 0 && rows_end_in_order(plan, slice)));
    if (!head_after_head_) {
      // Returning rows come first: tiles would otherwise reach them out of turn.
      cut_ = max_of(returning / plan.tile.rows - blocks_.begin, 0);
    } else if (item.key_tile > 0) {
      // Rows that the next tile to add does not see, such as another document's, come last.
      const int end = plan.bounds_of(slice, item.key_tile - 1).seen_by.end;
      const int shared = max_of(ceil_div(end, plan.tile.rows) - blocks_.begin, 0);
      if ((blocks_.size() - shared - 1) * plan.tile.rows > plan.tile.keys) cut_ = shared;
    }
  }

  [[nodiscard]] TS_DEVICE int row_block_count() const { return blocks_.size(); }

  // The head counts within the `group`.
  [[nodiscard]] TS_DEVICE Visit at(int index, int group) const {
    if (!head_after_head_) {
      return {index % group, blocks_.begin + (cut_ + index / group) % blocks_.size()};
    }
    const bool before_cut = index < cut_ * group;
    const int within = before_cut ? index : index - cut_ * group;
    const int count = before_cut ? cut_ : blocks_.size() - cut_;
    return {min_of(within / count, group - 1),
            blocks_.begin + (before_cut ? 0 : cut_) + within % count};
  }

 private:
  mask::Range blocks_;
  bool head_after_head_;
  int cut_ = 0;  // row blocks that go before the others if head after head, and otherwise after
};

}  // namespace tilesieve::attn::sm90
