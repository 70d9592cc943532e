// The last pass: it sums up the items of all slices, and lists them longest first.
#pragma once

#include <cstdint>

#include "mask/planner/draft.hpp"

namespace tilesieve::mask {

struct OrderItems {
  static constexpr const char* kName = "plan_order";
  static constexpr int kPhases = 4;
  static TS_HOST_DEVICE int jobs(const Draft& /*draft*/) { return 1; }

  template <hw::Team Team>
  static TS_DEVICE void run(const Draft& draft, int /*job*/, int phase, int member) {
    if (phase == 0) {
      if (member == 0) number_items<Team>(draft.plan);
    } else if (phase == 1) {
      tally<Team>(draft, member);
    } else {
      sort<Team>(draft, member, /*places=*/phase == 3);
      if (phase == 3 && member == 0) sum_up<Team>(draft);
    }
  }

 private:
  template <hw::Team Team>
  static TS_DEVICE void number_items(const Plan& plan) {
    const int slices = plan.item_slice_count();
    int total = 0;
    for (int base = 0; base < slices; base += Team::kSize) {
      const int slice = base + Team::rank();
      const Counts counts = slice < slices ? plan.counts(slice * plan.slices_per_item()) : Counts{};
      const int first = hw::scan_before<Team>(
          plan.tiling.items == Axis::kRows ? counts.row_blocks : counts.key_tiles, total, Sum{});
      if (slice < slices) Team::store_each(plan.arrays.first_items + slice, first);
    }
    Team::store(plan.arrays.first_items + slices, total);
  }

  template <hw::Team Team>
  static TS_DEVICE int item_count(const Plan& plan) {
    return Team::load(plan.arrays.first_items + plan.item_slice_count());
  }

  // Calls visit(exists, item, length) with all members, for the items of one team's share.
  template <hw::Team Team, class Visit>
  static TS_DEVICE void for_each_item(const Draft& draft, int member, Visit visit) {
    const Plan& plan = draft.plan;
    const auto first_of = [&](int slice) { return Team::load(plan.arrays.first_items + slice); };
    const Range share = share_of(item_count<Team>(plan), member);
    for (int base = share.begin; base < share.end; base += Team::kSize) {
      const int position = min_of(base + Team::rank(), share.end - 1);
      const int slice = hw::last_passing<hw::OneThread>(
          plan.item_slice_count(), [&](int each) { return first_of(each) <= position; });
      const ItemIndex item{slice, position - first_of(slice)};
      visit(base + Team::rank() < share.end, item, length_of(draft, item));
    }
  }

  static TS_DEVICE ItemLength length_of(const Draft& draft, ItemIndex item) {
    const int slice = item.slice * draft.plan.slices_per_item();
    return hw::load_constant(draft.lengths + Plan::at(slice, draft.item_room(), item.index));
  }

  template <hw::Team Team>
  static TS_DEVICE void tally(const Draft& draft, int member) {
    const Plan& plan = draft.plan;
    Tally mine{};
    for_each_item<Team>(draft, member, [&](bool exists, ItemIndex item, ItemLength length) {
      mine.steps += Team::sum(exists ? length.steps : 0);
      mine.longest = max_of(mine.longest, length.steps);
      mine.most_urgent = max_of(mine.most_urgent, length.urgency);
      if (!exists || plan.tiling.items != Axis::kKeys || item.index == 0) return;
      const int slice = item.slice * plan.slices_per_item();
      const Range rows = plan.key_tile(slice, item.index).seen_by;
      const Range before = plan.key_tile(slice, item.index - 1).seen_by;
      if (rows.empty() || before.empty()) return;
      const bool has_gap = length.steps < rows.size() / plan.tile().rows;
      mine.level += rows.begin <= before.begin || has_gap ? 1 : 0;
      mine.out_of_order += rows.begin < before.begin || rows.end < before.end || has_gap ? 1 : 0;
    });
    Team::store(draft.tallies + member,
                {mine.steps, Team::max(mine.longest), Team::max(mine.most_urgent),
                 Team::sum(mine.level), Team::sum(mine.out_of_order)});
  }

  template <hw::Team Team>
  static TS_DEVICE Tally total(const Draft& draft) {
    Tally all{};
    for (int member = Team::rank(); member < kCrew; member += Team::kSize) {
      const Tally its = Team::load(draft.tallies + member);
      all = {all.steps + its.steps, max_of(all.longest, its.longest),
             max_of(all.most_urgent, its.most_urgent), all.level + its.level,
             all.out_of_order + its.out_of_order};
    }
    // In two parts, since a team adds 32-bit numbers.
    constexpr int kLowBits = 24;
    const std::int64_t high = Team::sum(static_cast<int>(all.steps >> kLowBits));
    const int low = Team::sum(static_cast<int>(all.steps & ((1 << kLowBits) - 1)));
    return {(high << kLowBits) + low, Team::max(all.longest), Team::max(all.most_urgent),
            Team::sum(all.level), Team::sum(all.out_of_order)};
  }

  // A counting sort, which keeps the order within a class. It runs twice: to count, and to place.
  template <hw::Team Team>
  static TS_DEVICE void sort(const Draft& draft, int member, bool places) {
    const PlanArrays& arrays = draft.plan.arrays;
    const int most_urgent = total<Team>(draft).most_urgent;
    int next[kLengthClasses] = {};
    if (places) {
      int begin = 0;
      TS_UNROLL
      for (int kind = 0; kind < kLengthClasses; ++kind) {
        int earlier = 0;
        int all = 0;
        for (int other = Team::rank(); other < kCrew; other += Team::kSize) {
          const int size = Team::load(draft.class_sizes + (other * kLengthClasses + kind));
          earlier += other < member ? size : 0;
          all += size;
        }
        if (member == 0) Team::store(arrays.class_begins + kind, begin);
        next[kind] = begin + Team::sum(earlier);
        begin += Team::sum(all);
      }
      if (member == 0) Team::store(arrays.class_begins + kLengthClasses, begin);
    }

    for_each_item<Team>(draft, member, [&](bool exists, ItemIndex item, ItemLength length) {
      int own = 0;
      while (own < kLengthClasses - 1 && length.urgency <= most_urgent >> (own + 1)) ++own;
      TS_UNROLL
      for (int kind = 0; kind < kLengthClasses; ++kind) {
        const bool chosen = exists && own == kind;
        const int position = next[kind] + Team::count_before(chosen);
        if (places && chosen) Team::store_each(arrays.longest_first + position, item);
        next[kind] += Team::sum(chosen ? 1 : 0);
      }
    });
    if (places) return;
    TS_UNROLL
    for (int kind = 0; kind < kLengthClasses; ++kind) {
      Team::store(draft.class_sizes + (member * kLengthClasses + kind), next[kind]);
    }
  }

  template <hw::Team Team>
  static TS_DEVICE void sum_up(const Draft& draft) {
    const Plan& plan = draft.plan;
    const Tally all = total<Team>(draft);
    const int items = item_count<Team>(plan);
    const bool in_order =
        all.out_of_order == 0 && plan.has_intervals() && plan.slices_per_item() == 1;
    const bool long_first = Team::load(plan.arrays.first_items + 1) > 1 &&
                            length_of(draft, {0, 0}).steps > 4 * length_of(draft, {0, 1}).steps;
    const std::uint32_t traits = (in_order ? Workload::kInOrder : 0) |
                                 (2 * all.level > items ? Workload::kLevel : 0) |
                                 (long_first && !in_order ? Workload::kLongFirst : 0);
    Team::store(plan.arrays.workload, {items, all.longest, static_cast<float>(all.steps), traits});
  }
};

}  // namespace tilesieve::mask
