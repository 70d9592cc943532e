// The forward pass's work items. One is a block of rows of the heads that are packed together, with
// its key tiles or a split of them.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/schedule/splits.cuh"
#include "attention/schedule/tickets.cuh"

namespace tilesieve::attn {

inline mask::Tiling forward_tiling_of(const ForwardProblem& problem, mask::TileShape tile) {
  const Extents& size = problem.size;
  const auto packing =
      mask::HeadPacking::of(problem.masking.per_query_head ? 1 : size.group_size());
  // Bitmaps have a bit a query, which is slow to repeat, and two slabs must share a word of them.
  const int most_for_cells = packing.spread == 1 ? kFewQueries : mask::kWordRows;
  const bool packs = problem.masking.form != Masking::kCells || size.q_len <= most_for_cells;
  // Packed heads span so few queries that the diagonal seldom cuts two tiles.
  const bool follows_diagonal =
      packing.heads() == 1 && problem.masking.form != Masking::kCells && size.q_len > kFewQueries;
  return {.tile = tile,
          .packing = packs ? packing : mask::HeadPacking{},
          .follows_diagonal = follows_diagonal};
}

// Where an item's rows lie.
struct alignas(16) ItemRows {
  int batch;
  int head;  // the first of those that are packed
  mask::Range queries;
  int first_slab;
  int split;
};

// One warp's part of them.
struct Slab {
  int batch;
  int head;
  mask::Range queries;  // may be empty, or reach past the slab

  static TS_DEVICE Slab of(const ItemRows& item, const mask::HeadPacking& packing, int index) {
    const auto [query, head] = packing.corner_of(item.first_slab + index);
    return {item.batch, item.head + head, {item.queries.begin + query, item.queries.end}};
  }
};

struct alignas(16) ItemKeys {
  int kv_head;
  int mask_slice;
  int key_end;
  int sequence = 0;  // only for the 8-bit modes
};

struct ForwardItem {
  ItemRows rows;
  ItemKeys keys;
  mask::RowBlock block;
  // Its share of the block's. An item with none still takes one step, past the last key: that is
  // all hidden, which gives the rows their zeros.
  mask::Range tiles;
  int first_key;
  int splits;  // of its block
};

class ForwardSchedule {
 public:
  ForwardSchedule() = default;

  ForwardSchedule(const ForwardProblem& problem, const mask::Plan& plan)
      : replicas_(Replicas::of(plan, problem.size.batch,
                               problem.size.heads / plan.tiling.packing.heads())),
        splits_(splits_of(problem, plan.tiling)),
        group_(problem.size.group_size()),
        is_level_(!plan.has_mask() && (plan.q_len <= kFewQueries ||
                                       plan.band.covers({0, plan.q_len}, {0, plan.kv_len}))) {
    checked_item_count(std::int64_t{replicas_.most_items} * splits_);
  }

  [[nodiscard]] TS_HOST_DEVICE int splits() const { return splits_; }
  [[nodiscard]] int most_tickets() const { return replicas_.most_items * splits_; }
  [[nodiscard]] int usual_tickets() const { return replicas_.usual_items * splits_; }

  // What only the device knows.
  struct Order {
    int items;
    int splits;  // of the longest items
    int tickets;
    // The first tickets are not sorted by length, which would part items that share their keys.
    int unsorted;

    // All items are about as long.
    [[nodiscard]] TS_DEVICE bool is_level() const { return unsorted == tickets; }
  };

  // The tickets of one class of lengths. They take its items replica after replica, so that
  // neighbours find each other's keys in L2. A scheduler keeps the last one, which most often holds
  // its next ticket too.
  struct Stretch {
    mask::Range tickets;  // begins as if it had the opening replicas too
    int first_item;
    int items;
    int splits;
  };

  [[nodiscard]] TS_DEVICE Order order(const mask::Plan& plan) const {
    const mask::Workload work = replicas_.workload(plan);
    const int tickets = work.items * replicas_.of_slice * splits_;
    Order order{work.items, splits_, tickets,
                is_level_ ? tickets : work.items * opening_replicas(plan)};
    if (!is_level_ && splits_ > 1) {
      const float share =
          work.steps * static_cast<float>(replicas_.of_slice) * (1.F / kNominalBlocks);
      const auto length = static_cast<int>(ceilf(split_length_for(share)));
      order.splits = clamp_to(ceil_div(work.longest, length), 1, splits_);
      order.tickets = stretch_of(plan, order, INT32_MAX).tickets.end;
    }
    return order;
  }

  // By a whole warp. Tickets rise from call to call, and `stretch` starts as zeros.
  [[nodiscard]] TS_DEVICE ForwardItem item(const mask::Plan& plan, const Order& order, int ticket,
                                           Stretch& stretch) const {
    const bool sorted = ticket >= order.unsorted;
    if (ticket >= stretch.tickets.end) [[unlikely]] {
      stretch = sorted ? stretch_of(plan, order, ticket)
                       : Stretch{{0, order.unsorted}, 0, order.items, splits_};
    }
    const int copy = quotient(ticket - stretch.tickets.begin, stretch.items);
    const int position = ticket - stretch.tickets.begin - copy * stretch.items;
    // From a class's last item to its first, since later rows tend to see more.
    const int rank = stretch.first_item + stretch.items - 1 - position;
    const ItemList items = items_of(plan, order);
    const auto [slice, index] =
        sorted ? items.by_length(plan.has_mask() ? rank : stretch.first_item + position)
        : replicas_.slices == 1 ? mask::ItemIndex{0, rank}
                                : items.item_at(rank);
    const int splits = stretch.splits;
    const int replica = splits == 1 ? copy : quotient(copy, splits);
    const int split = copy - replica * splits;
    const mask::RowBlock block = plan.row_block(slice, index);
    const auto [batch, unit] = replicas_.owner_of(slice, replica);
    const int head = unit * plan.tiling.packing.heads();
    const int kv_head = plan.tiling.packing.heads() == group_ ? unit : quotient(head, group_);

    const mask::Range all = block.key_tiles.hull;
    const auto edge = [&](int each) { return all.begin + all.size() * each / splits; };
    const mask::Range tiles = splits == 1 ? all : mask::Range{edge(split), edge(split + 1)};
    const int skipped_keys = (tiles.begin - all.begin) * plan.tile().keys;
    return {.rows = {batch, head, block.rows, block.first_slab, split},
            .keys = {kv_head, slice, block.key_end},
            .block = block,
            .tiles = tiles,
            .first_key = tiles.empty() ? plan.kv_len : block.first_key + skipped_keys,
            .splits = splits};
  }

 private:
  // The closing ones keep each block busy for twice as long as the longest item does.
  [[nodiscard]] TS_DEVICE int opening_replicas(const mask::Plan& plan) const {
    if (!plan.has_mask() || splits_ > 1) return 0;
    const mask::Workload work = replicas_.workload(plan);
    const auto longest = static_cast<float>(work.longest);
    if (replicas_.slices == 1 && work.steps >= 0.75F * longest * static_cast<float>(work.items))
      return replicas_.of_slice;
    const float closing = 2 * kNominalBlocks * longest * hw::reciprocal(hw::max(work.steps, 1));
    return max_of(replicas_.of_slice - 1 - static_cast<int>(closing), 0);
  }

  [[nodiscard]] TS_DEVICE ItemList items_of(const mask::Plan& plan, const Order& order) const {
    return {plan, replicas_.slices, order.items};
  }

  // Past the last ticket, an empty one. Each class is half as long as the one before, and so has
  // half the splits.
  [[nodiscard]] TS_DEVICE Stretch stretch_of(const mask::Plan& plan, const Order& order,
                                             int ticket) const {
    // A lane takes a class, and those past the last have no items.
    const int kind = min_of(hw::opaque(hw::lane_index()), mask::kLengthClasses);
    const int first = items_of(plan, order).class_begin(kind);
    const int items =
        items_of(plan, order).class_begin(min_of(kind + 1, mask::kLengthClasses)) - first;
    const int splits = ((order.splits - 1) >> kind) + 1;
    const int count = items * (replicas_.of_slice - opening_replicas(plan)) * splits;
    const int end =
        order.unsorted + hw::scan<hw::WarpTeam>(count, [](int a, int b) { return a + b; });
    const int lane = min_of(hw::count_bits(hw::ballot(end <= ticket)), mask::kLengthClasses);
    const auto its = [lane](int value) { return hw::uniform(hw::shuffle(value, lane)); };
    return {{its(end - items * replicas_.of_slice * splits), its(end)},
            its(first),
            its(items),
            its(splits)};
  }

  Replicas replicas_{};
  int splits_ = 1;
  int group_ = 1;
  bool is_level_ = false;  // as far as the host knows
};

// Of an item that has tiles.
TS_DEVICE int first_tile_of_sequence(const mask::Plan& plan, const ForwardItem& item) {
  const int slice = item.keys.mask_slice;
  return plan.own_tile(plan.sequence(slice, plan.sequence_of_tile(slice, item.tiles.begin)));
}

// Where to look for an item's next tiles, if not from `tile`.
TS_DEVICE int past(mask::Range gap, int tile) { return gap.contains(tile) ? gap.end : tile; }

}  // namespace tilesieve::attn
