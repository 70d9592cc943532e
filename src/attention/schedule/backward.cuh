// The backward pass's work items. One is a key tile of one KV head, for all of its query heads or a
// part of them. This fixes the order of every sum, and with that the result's bits.
//
// Key tiles add into a row block's dQ in the order of their tickets. So a block only ever waits for
// an earlier ticket, whose block is already running: however few are resident, none can deadlock.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "attention/schedule/tickets.cuh"

namespace tilesieve::attn {

inline mask::Tiling backward_tiling_of(mask::TileShape tile) {
  return {.tile = tile, .items = mask::Axis::kKeys};
}

// The part of the schedule that is made on the device, ahead of the kernel that follows it.
struct BackwardOrder {
  // Opening tiles go from last to first. On causal, document and window masks each then reaches any
  // rows a step or two after the tile before it, and finds them in L2.
  Phase opening;
  // These may go from first to last instead, which is longest first, and may split their heads.
  Phase closing;

  struct alignas(16) {
    int items;
    int late;      // 1 if each slice's first tile would end the call alone. All then come last.
    int in_order;  // as mask::Workload has it
    int tickets;
  } all;
  // Short items take a scheduler longer to find than the math warps to do. So a ticket may stand
  // for the same tile of several KV heads. The phases then count such bundles.
  alignas(16) int bundle;
};

struct KeyItem {
  int batch;
  int kv_head;
  int mask_slice;  // of the KV head's first query head
  int key_tile;
  mask::Range heads;
  int step;        // from this tile to those that add before it: 1 or -1
  int slot;        // of its partial dK and dV, or -1 if it has all heads
  int bundle = 1;  // it and the items of the next KV heads
};

// A key tile should reach each row block a step or two after the tile before it: sooner, and it
// waits for its turn; later, and the rows have left L2. So heads take turns, until a round of them
// has this many steps. A round of 132 puts one step between a head's tiles.
struct TileSpacing {
  int level = 300;     // where tiles begin at the same rows
  int staggered = 64;  // where each begins ahead of the one that follows it
};

class BackwardSchedule {
 public:
  BackwardSchedule() = default;

  // `slots`: how many items may leave partial sums.
  // `ticket_steps`: about how many steps a bundle may have.
  BackwardSchedule(const Extents& size, const mask::Plan& plan, int slots, int ticket_steps,
                   TileSpacing spacing = {})
      : replicas_(Replicas::of(plan, size.batch, size.kv_heads)),
        group_(size.group_size()),
        slots_(slots),
        ticket_steps_(ticket_steps),
        spacing_(spacing) {}

  [[nodiscard]] int most_tickets() const { return replicas_.most_items + slots_; }

  [[nodiscard]] TS_DEVICE BackwardOrder order(const mask::Plan& plan) const {
    using mask::Workload;
    const Workload work = replicas_.workload(plan);
    const int replicas = replicas_.of_slice;
    const float mean = hw::max(work.steps / static_cast<float>(work.items), 1);
    const auto longest = static_cast<float>(work.longest);
    const float block_steps = work.steps * static_cast<float>(replicas) / kNominalBlocks;
    const bool late = work.is(Workload::kLongFirst);
    const bool sorts = work.is(Workload::kInOrder) && longest > kUneven * mean;

    // The closing items must outlast the longest opening one. Grouped heads gain from closing all
    // along: their tiles then follow each other closely, and find their rows in L2.
    int closing = late || (sorts && group_ > 1)
                      ? replicas
                      : round_up_to_int(kNominalBlocks * longest / hw::max(work.steps, 1));
    closing = min_of(closing, replicas);
    const int parts = parts_for(work, block_steps, closing, sorts || late);
    if (parts == 1 && (!sorts || (group_ == 1 && longest < kWorthSorting * block_steps)))
      closing = 0;

    int bundle = 1;
    const float item_steps = mean * static_cast<float>(group_) + kItemCost;
    while (closing == 0 && replicas_.per_batch % (2 * bundle) == 0 &&
           item_steps * static_cast<float>(2 * bundle) <= static_cast<float>(ticket_steps_) &&
           work.items * replicas >= 2 * bundle * kLeastBundles) {
      bundle *= 2;
    }

    const auto phase = [&](int count, int its_parts, bool sorted) {
      const int round = !sorted && work.is(Workload::kLevel) ? spacing_.level : spacing_.staggered;
      const auto heads = static_cast<float>(ceil_div(group_, its_parts));
      return Phase{count, its_parts, chains_for(round, mean * heads * static_cast<float>(bundle)),
                   sorted};
    };
    return {phase(replicas / bundle - closing, 1, false),
            phase(closing, parts, sorts),
            {work.items, late, work.is(Workload::kInOrder),
             work.items * (replicas / bundle + closing * (parts - 1))},
            bundle};
  }

  // By a whole warp.
  [[nodiscard]] TS_DEVICE KeyItem item(const mask::Plan& plan, const BackwardOrder* order,
                                       int ticket) const {
    const auto all = hw::load_global(&order->all);
    const int opening = hw::load_global(&order->opening.replicas);
    // With late tiles, either phase is empty.
    const bool closes = ticket >= all.items * opening;
    const Phase phase = hw::load_global(closes ? &order->closing : &order->opening);
    if (closes) ticket -= all.items * opening;

    const ItemList list(plan, replicas_.slices, all.items);
    const int copies = phase.replicas * phase.parts;
    const int late = ticket - (all.items - all.late * replicas_.slices) * copies;
    const auto [slice, index, replica, part] =
        late < 0 ? list.find(phase, ticket, all.late)
                 : Ticketed{late / copies, 0, late % copies / phase.parts, late % phase.parts};
    const int bundle = hw::load_global(&order->bundle);
    const auto [batch, kv_head] =
        replicas_.owner_of(slice, closes ? opening + replica : replica * bundle);
    const auto edge = [&](int each) { return kv_head * group_ + each * group_ / phase.parts; };
    const int slot = phase.parts == 1
                         ? -1
                         : (list.first_item(slice) + index) * copies + replica * phase.parts + part;
    return {batch,
            kv_head,
            slice * plan.slices_per_item(),
            index,
            {edge(part), edge(part + 1)},
            phase.longest_first != 0 ? -1 : 1,
            slot,
            bundle};
  }

  // Of the items whose heads are split, the one whose parts start at slot `parts * index`. By a
  // whole warp.
  [[nodiscard]] TS_DEVICE KeyItem split_item(const mask::Plan& plan, const BackwardOrder& order,
                                             int index) const {
    const mask::ItemIndex item =
        ItemList(plan, replicas_.slices, order.all.items).item_at(index / order.closing.replicas);
    const auto [batch, kv_head] =
        replicas_.owner_of(item.slice, order.opening.replicas + index % order.closing.replicas);
    return {batch, kv_head, item.slice * plan.slices_per_item(), item.index,
            {},    0,       index * order.closing.parts};
  }

 private:
  static constexpr float kItemCost = 3;  // in steps, like the next
  static constexpr float kPartCost = 6;  // with its share of adding them up
  static constexpr int kLeastBundles = 16 * kNominalBlocks;
  static constexpr float kUneven = 1.25F;        // the longest item over the mean
  static constexpr float kWorthSorting = 0.05F;  // the longest item over a block's work

  static TS_DEVICE int round_up_to_int(float value) {
    return static_cast<int>(min_of(value, float{mask::kFar})) + 1;
  }

  static TS_DEVICE int chains_for(int round, float steps) {
    return round_up_to_int(static_cast<float>(round - 1) / steps);
  }

  // The split of the closing items' heads that should end the call soonest. Times count steps.
  [[nodiscard]] TS_DEVICE int parts_for(const mask::Workload& work, float block_steps, int closing,
                                        bool longest_first) const {
    const auto group = static_cast<float>(group_);
    const float items = static_cast<float>(work.items) * static_cast<float>(closing);
    const auto time_with = [&](int parts) {
      const auto heads = static_cast<float>(ceil_div(group_, parts));
      const float longest = static_cast<float>(work.longest) * heads;
      const float edges = parts == 1 ? kItemCost : kPartCost * static_cast<float>(parts);
      const float even = block_steps * group + edges * items / kNominalBlocks;
      return hw::max(even + (longest_first ? 0.1F : 0.5F) * longest, 1.1F * longest);
    };
    int best = 1;
    for (int parts = 2;
         parts <= group_ && items * static_cast<float>(parts) <= static_cast<float>(slots_);
         ++parts) {
      if (time_with(parts) < time_with(best)) best = parts;
    }
    return best;
  }

  Replicas replicas_{};
  int group_ = 1;
  int slots_ = 0;
  int ticket_steps_ = 0;
  TileSpacing spacing_;
};

}  // namespace tilesieve::attn
