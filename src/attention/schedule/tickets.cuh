// The schedule of both passes. A plan lists the items of each slice of the mask; a call repeats
// them for every batch entry and head that reads the slice, and a ticket names one such replica.
// Nothing here depends on the card.
//
// The longest items come first, so that the blocks finish together. That holds only for the closing
// replicas: the opening ones run one after another, and their operands stay in L2.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "hw/hw.cuh"
#include "hw/warp_team.cuh"
#include "mask/plan.hpp"
#include "mask/planner.hpp"
#include "tilesieve/error.hpp"

namespace tilesieve::attn {

// The SMs that schedules are balanced for. Results keep their bits on any other number.
inline constexpr int kNominalBlocks = 132;

// Tickets are 32-bit, and every block draws one past the last.
inline int checked_item_count(std::int64_t items) {
  constexpr int kMost = std::numeric_limits<int>::max() / 2;
  if (items > kMost) {
    throw Error(Error::Kind::kValue, "batch x heads x tiles makes " + std::to_string(items) +
                                         " work items; the GPU kernels accept " +
                                         std::to_string(kMost));
  }
  return static_cast<int>(items);
}

// Of numbers that are not negative, in two thirds of the instructions.
TS_DEVICE int quotient(unsigned dividend, unsigned divisor) {
  return static_cast<int>(dividend / divisor);
}

// Draws the next number from a counter that all blocks share. Lane 0 gets it, and need not wait.
TS_DEVICE int draw_ticket(int* counter) {
  return hw::lane_index() == 0 ? hw::atomic_add(counter, 1) : 0;
}

// What the host knows of a call's items.
struct Replicas {
  int slices;     // with items of their own
  int of_slice;   // replicas
  int per_batch;  // of those
  int slice_heads;
  int most_items;           // all replicas included
  int usual_items;          // if each slice is one sequence
  mask::Workload unmasked;  // if the call has no mask

  // `units`: the heads, or packs of heads, that have items of their own.
  static Replicas of(const mask::Plan& plan, int batch, int units) {
    const int slice_heads = plan.mask_heads / plan.slices_per_item();
    const int per_batch = units / slice_heads;
    const mask::Counts most = mask::most_counts(plan);
    const bool by_rows = plan.tiling.items == mask::Axis::kRows;
    const std::int64_t all = std::int64_t{batch} * units;
    const int most_items = checked_item_count(all * (by_rows ? most.row_blocks : most.key_tiles));
    const int usual = by_rows ? plan.blocks_for(plan.q_len) : plan.tiles_for(plan.kv_len);
    return {.slices = plan.item_slice_count(),
            .of_slice = per_batch * (plan.mask_batch == 1 ? batch : 1),
            .per_batch = per_batch,
            .slice_heads = slice_heads,
            .most_items = most_items,
            .usual_items = min_of(static_cast<int>(all * usual), most_items),
            .unmasked = plan.has_mask() ? mask::Workload{} : workload_of_band(plan, most)};
  }

  [[nodiscard]] TS_DEVICE mask::Workload workload(const mask::Plan& plan) const {
    return plan.has_mask() ? hw::load_constant(plan.arrays.workload) : unmasked;
  }

  struct Owner {
    int batch;
    int unit;
  };

  [[nodiscard]] TS_DEVICE Owner owner_of(int slice, int replica) const {
    const int by_slice = slice_heads == 1 ? slice : quotient(slice, slice_heads);
    const int by_replica = of_slice == per_batch ? 0 : quotient(replica, per_batch);
    return {by_slice + by_replica,
            (slice - by_slice * slice_heads - by_replica) * per_batch + replica};
  }

 private:
  // From a few samples. Forward schedules read only the count.
  static mask::Workload workload_of_band(const mask::Plan& plan, const mask::Counts& counts) {
    if (plan.tiling.items == mask::Axis::kRows) return {counts.row_blocks};
    constexpr int kSamples = 8;
    mask::Workload workload{counts.key_tiles, 0, 0, mask::Workload::kInOrder};
    int level = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      const mask::KeyTile tile = plan.key_tile(0, (counts.key_tiles - 1) * sample / (kSamples - 1));
      const int steps = plan.blocks_seeing(tile, plan.sequence(0, 0)).size();
      workload.longest = max_of(workload.longest, steps);
      workload.steps += static_cast<float>(steps) * static_cast<float>(counts.key_tiles) / kSamples;
      level += tile.seen_by.begin == 0 ? 1 : 0;
    }
    if (2 * level > kSamples) workload.traits |= mask::Workload::kLevel;
    return workload;
  }
};

// A run of tickets, for all items of some of each slice's replicas.
struct alignas(16) Phase {
  int replicas;
  int parts;     // into which each item is cut
  int together;  // about this many replicas or parts take turns, item by item
  int longest_first;
};

struct Ticketed {
  int slice;  // of those with items
  int index;  // of the row block or key tile
  int replica;
  int part;
};

// All of these are for a whole warp.
class ItemList {
 public:
  TS_DEVICE ItemList(const mask::Plan& plan, int slices, int items)
      : plan_(plan), slices_(slices), items_(items) {}

  // Without `longest_first`, slices run one after another, each from its last item to its first.
  // They may leave out that first one.
  [[nodiscard]] TS_DEVICE Ticketed find(const Phase& phase, int ticket, int left_out = 0) const {
    const int copies = phase.replicas * phase.parts;
    const bool sorted = phase.longest_first != 0;
    const auto begin_of = [&](int run) {
      return sorted ? class_begin(run) : first_item(run) - left_out * run;
    };
    const int run =
        hw::last_passing<hw::WarpTeam>(sorted ? mask::kLengthClasses : slices_,
                                       [&](int each) { return begin_of(each) * copies <= ticket; });
    const int begin = begin_of(run);
    const int count = begin_of(run + 1) - begin;
    const auto [position, copy] = deal(ticket - begin * copies, count, copies, phase.together);
    const mask::ItemIndex item = sorted ? by_length(begin + position)
                                        : mask::ItemIndex{run, count + left_out - 1 - position};
    const int replica = phase.parts == 1 ? copy : copy / phase.parts;
    return {item.slice, item.index, replica, copy - replica * phase.parts};
  }

  // Where a slice's items stand among all.
  [[nodiscard]] TS_DEVICE int first_item(int slice) const {
    return plan_.has_mask() ? hw::load_constant(plan_.arrays.first_items + slice) : slice * items_;
  }

  [[nodiscard]] TS_DEVICE mask::ItemIndex item_at(int position) const {
    const int slice = hw::last_passing<hw::WarpTeam>(
        slices_, [&](int each) { return first_item(each) <= position; });
    return {slice, position - first_item(slice)};
  }

  // With no mask, the lengths are taken for those of a causal call.
  [[nodiscard]] TS_DEVICE int class_begin(int kind) const {
    if (plan_.has_mask()) return hw::load_constant(plan_.arrays.class_begins + kind);
    return kind == mask::kLengthClasses ? items_ : items_ - (items_ >> kind);
  }

  [[nodiscard]] TS_DEVICE mask::ItemIndex by_length(int position) const {
    if (plan_.has_mask()) return hw::load_constant(plan_.arrays.longest_first + position);
    return {0, plan_.tiling.items == mask::Axis::kRows ? items_ - 1 - position : position};
  }

 private:
  struct Dealt {
    int position;
    int copy;
  };

  // Copies come in sets, whose members take turns. The last sets take one each of those left over.
  static TS_DEVICE Dealt deal(int ticket, int count, int copies, int together) {
    const int passed = quotient(ticket, count);
    if (together == 1) return {ticket - passed * count, passed};
    const int sets = max_of((copies + together / 2) / together, 1);
    const int size = copies / sets;
    const int in_small_sets = (sets - copies % sets) * size;
    const int base = passed < in_small_sets ? 0 : in_small_sets;
    const int members = passed < in_small_sets ? size : size + 1;
    const int first = base + (passed - base) / members * members;
    const int within = ticket - first * count;
    return {within / members, first + within % members};
  }

  const mask::Plan& plan_;
  int slices_;
  int items_;
};

}  // namespace tilesieve::attn
