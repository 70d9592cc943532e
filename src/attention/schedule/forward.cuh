// The forward pass's work items. One is a block of rows of the heads that are packed together, with
// its key tiles or a split of them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/schedule/tickets.cuh"

namespace tilesieve::attn {

// Calls of more queries never split their keys, so that a sequence's bits are its own.
inline constexpr int kFewQueries = 128;

inline mask::Tiling forward_tiling_of(const ForwardProblem& problem, mask::TileShape tile) {
  const Extents& size = problem.size;
  const auto packing =
      mask::HeadPacking::of(problem.masking.per_query_head ? 1 : size.group_size());
  // Bitmaps have a bit a query, which is slow to repeat, and two slabs must share a word of them.
  const int most_for_cells = packing.spread == 1 ? kFewQueries : mask::kWordRows;
  const bool packs = problem.masking.form != Masking::kCells || size.q_len <= most_for_cells;
  return {.tile = tile, .packing = packs ? packing : mask::HeadPacking{}};
}

// A call of few queries would not fill the GPU, so its keys are split between blocks.
inline int splits_of(const ForwardProblem& problem, const mask::Tiling& tiling) {
  constexpr int kMostSplits = 64;
  constexpr int kItemCost = 1;  // in tiles, like the next
  constexpr int kMergeCost = 2;
  const Extents& size = problem.size;
  if (size.q_len > kFewQueries || !problem.may_split_keys()) return 1;
  const mask::Plan shape{.tiling = tiling};
  const int sequences = std::clamp(problem.masking.sequences.value_or(1), 1, size.q_len);
  const std::int64_t items = std::int64_t{size.batch} * size.heads / tiling.packing.heads() *
                             sequences * shape.blocks_for(ceil_div(size.q_len, sequences));
  const int tiles = shape.tiles_for(ceil_div(size.kv_len, sequences));
  int least = 1;
  if (problem.masking.form == Masking::kIntervals && size.batch * sequences > 1) {
    // Only the device knows the lengths. One of kSkew times the mean must not outlast the others.
    constexpr int kSkew = 8;
    constexpr int kLeastTiles = 4;
    const auto wanted = static_cast<int>(ceil_div<std::int64_t>(kSkew * kNominalBlocks, items));
    least = std::clamp(std::min(wanted, tiles / kLeastTiles), 1, kMostSplits);
  }
  if (items >= 4 * kNominalBlocks) return least;
  const auto cost = [&](int splits) {
    return ceil_div<std::int64_t>(items * splits, kNominalBlocks) *
               (ceil_div(tiles, splits) + kItemCost) +
           (splits > 1 ? kMergeCost : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(tiles, kMostSplits); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return std::max(best, least);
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
  bool closes;  // it belongs to the closing phase
};

class ForwardSchedule {
 public:
  ForwardSchedule() = default;

  ForwardSchedule(const ForwardProblem& problem, const mask::Plan& plan)
      : replicas_(Replicas::of(plan, problem.size.batch,
                               problem.size.heads / plan.tiling.packing.heads())),
        splits_(splits_of(problem, plan.tiling)),
        group_(problem.size.group_size()) {
    checked_item_count(std::int64_t{replicas_.most_items} * splits_);
  }

  [[nodiscard]] TS_HOST_DEVICE int splits() const { return splits_; }
  [[nodiscard]] int most_tickets() const { return replicas_.most_items * splits_; }
  [[nodiscard]] int usual_tickets() const { return replicas_.usual_items * splits_; }

  // What only the device knows.
  struct Order {
    int items;
    int closing;  // replicas
  };

  [[nodiscard]] TS_DEVICE Order order(const mask::Plan& plan) const {
    // Enough items for the short ones to even out the long ones.
    constexpr int kClosingItems = 1024;
    const int items = replicas_.workload(plan).items;
    return {items, min_of(replicas_.of_slice, ceil_div(kClosingItems, items))};
  }

  [[nodiscard]] TS_DEVICE int tickets(const Order& order) const {
    return order.items * replicas_.of_slice * splits_;
  }

  // By a whole warp.
  [[nodiscard]] TS_DEVICE ForwardItem item(const mask::Plan& plan, const Order& order,
                                           int ticket) const {
    const int opening = replicas_.of_slice - order.closing;
    const int opening_tickets = order.items * opening * splits_;
    const bool closes = ticket >= opening_tickets;
    const auto [slice, index, replica, split] =
        ItemList(plan, replicas_.slices, order.items)
            .find({closes ? order.closing : opening, splits_, 1, closes},
                  closes ? ticket - opening_tickets : ticket);
    const mask::RowBlock block = plan.row_block(slice, index);
    const auto [batch, unit] = replicas_.owner_of(slice, closes ? opening + replica : replica);
    const int head = unit * plan.tiling.packing.heads();
    const int kv_head = plan.tiling.packing.heads() == group_ ? unit : head / group_;

    const mask::Range all = block.key_tiles.hull;
    const auto edge = [&](int each) { return all.begin + all.size() * each / splits_; };
    const mask::Range tiles = splits_ == 1 ? all : mask::Range{edge(split), edge(split + 1)};
    const int skipped_keys = (tiles.begin - all.begin) * plan.tile().keys;
    return {.rows = {batch, head, block.rows, block.first_slab, split},
            .keys = {kv_head, slice, block.key_end},
            .block = block,
            .tiles = tiles,
            .first_key = tiles.empty() ? plan.kv_len : block.first_key + skipped_keys,
            .closes = closes};
  }

 private:
  Replicas replicas_{};
  int splits_ = 1;
  int group_ = 1;
};

// Where to look for an item's next 32 tiles, if not from `tile`.
TS_DEVICE int past_gap(const mask::RowBlock& block, int tile) {
  return block.key_tiles.gap.contains(tile) ? block.key_tiles.gap.end : tile;
}

}  // namespace tilesieve::attn
