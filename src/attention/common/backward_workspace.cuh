// What the backward pass keeps in global memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/row_terms.cuh"
#include "attention/problem.hpp"
#include "attention/schedule/backward.cuh"
#include "attention/work.cuh"

namespace tilesieve::attn {

inline constexpr int kBackwardGroups = 2;  // math warpgroups

// 64 keys by 64 channels of dK or dV, over a part of the heads, as a warpgroup's registers hold it.
inline constexpr int kPartialPanelFloats = 64 * 64;

class BackwardWorkspace {
 public:
  // Enough parts for eight rounds of the blocks. More would only add to their cost.
  static constexpr int kMostSlots = 1024;

  BackwardWorkspace() = default;

  // `sum_channels`: of the running sums. `slot_panels`: 0 for a kernel that cannot split heads.
  // With a null `memory`, good only for bytes().
  BackwardWorkspace(const ForwardProblem& problem, mask::TileShape tile, int sum_channels,
                    int slot_panels, void* memory)
      : memory_(static_cast<std::byte*>(memory)),
        rows_(round_up(problem.size.q_len + tile.rows, kWarpRows)),
        sum_channels_(sum_channels),
        slot_panels_(slot_panels) {
    const Extents& size = problem.size;
    const int tiles = ceil_div(size.kv_len, tile.keys);
    const int sequences =
        problem.masking.form == Masking::kIntervals ? std::min(size.q_len, tiles) : 0;
    slabs_ = ceil_div(size.q_len, kWarpRows) + 1 + sequences;
    const std::int64_t heads = std::int64_t{size.batch} * size.heads;
    all_slabs_ = checked_item_count(heads * slabs_);
    if (size.group_size() > 1 && slot_panels > 0) {
      // Sequences add tiles, but those that are too short to need it would add the most.
      slots_ = static_cast<int>(std::min<std::int64_t>(heads * (tiles + tiles / 4), kMostSlots));
    }
    partials_at_ = std::int64_t{all_slabs_} * kWarpRows * sum_channels * kWord;
    statistics_at_ =
        partials_at_ + std::int64_t{slots_} * slot_panels * kPartialPanelFloats * kWord;
    order_at_ = statistics_at_ + heads * rows_ * kStatisticsBytes;
    turns_at_ = order_at_ + int{sizeof(BackwardOrder)};
  }

  [[nodiscard]] std::size_t bytes() const { return turns_at_ + counter_count() * kWord; }
  [[nodiscard]] int slots() const { return slots_; }
  [[nodiscard]] TS_HOST_DEVICE int slabs_per_head() const { return slabs_; }
  // A tile more than there are: a block's statistics are read whole.
  [[nodiscard]] TS_HOST_DEVICE int rows_per_head() const { return rows_; }

  // The fp32 sum of dQ so far, for 16 rows, in the order of a warp's registers.
  [[nodiscard]] TS_DEVICE float* query_sums(int slab, int column) const {
    return reinterpret_cast<float*>(memory_) +
           (std::int64_t{slab} * sum_channels_ + column) * kWarpRows;
  }

  [[nodiscard]] TS_DEVICE float* partial_panel(int slot, int panel) const {
    return reinterpret_cast<float*>(memory_ + partials_at_) +
           (slot * slot_panels_ + panel) * kPartialPanelFloats;
  }

  // Each row's lse and delta, which is dO . O less lse's own gradient. `head` counts through the
  // batch.
  template <class Statistics>
  [[nodiscard]] TS_DEVICE Statistics* statistics(int head, int row) const {
    static_assert(sizeof(Statistics) == kStatisticsBytes);
    return reinterpret_cast<Statistics*>(memory_ + statistics_at_) +
           (std::int64_t{head} * rows_ + row);
  }

  [[nodiscard]] TS_DEVICE BackwardOrder* order() const {
    return reinterpret_cast<BackwardOrder*>(memory_ + order_at_);
  }

  // These start at zero: the tickets, then the turns.
  [[nodiscard]] TS_DEVICE int* counters() const {
    return reinterpret_cast<int*>(memory_ + turns_at_);
  }
  [[nodiscard]] TS_HOST_DEVICE std::int64_t counter_count() const {
    return 1 + std::int64_t{all_slabs_} * kBackwardGroups;
  }
  [[nodiscard]] TS_DEVICE int* tickets() const { return counters(); }

  // Names the key tile whose share of dQ one warpgroup's columns of a row block received last.
  [[nodiscard]] TS_DEVICE int* turn(int slab, int group) const {
    return counters() + 1 + (slab * kBackwardGroups + group);
  }

 private:
  static constexpr int kWord = 4;
  static constexpr int kStatisticsBytes = 16;

  std::byte* memory_ = nullptr;
  std::int64_t partials_at_ = 0;
  std::int64_t statistics_at_ = 0;
  std::int64_t order_at_ = 0;
  std::int64_t turns_at_ = 0;
  int rows_ = 0;
  int slabs_ = 0;
  int all_slabs_ = 0;
  int slots_ = 0;
  int sum_channels_ = 0;
  int slot_panels_ = 0;
};

}  // namespace tilesieve::attn
