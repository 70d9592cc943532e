// What the CPU's passes share. Each keeps a few blocks of one axis in the lanes of its panels, and
// streams the live tiles of the other axis past them.
#pragma once

#include <omp.h>

#include <array>
#include <cstdint>

#include "attention/cpu/scratch.hpp"
#include "attention/cpu/tile_math.hpp"
#include "attention/problem.hpp"
#include "mask/plan.hpp"

namespace tilesieve::attn::cpu {

using mask::Plan;
using mask::Range;

inline constexpr mask::TileShape kTile{kLanes, kLanes};

// Blocks that share each streamed tile, and so the cost of fetching and converting it.
inline constexpr int kBlocksPerItem = 4;

Line filled_line(float value);

Scoring scoring_of(const ForwardProblem& problem);

struct RowResult {
  float factor;  // normalises the row's output
  float lse;
};

RowResult finish_row(double max_logit, double sum, double sink);

// One batch entry and head of an operand.
class HeadView {
 public:
  HeadView(const TileMath& math, DType dtype, const Operand& operand, int batch, int head,
           int channels);

  Matrix read(Range rows, Rows& buffer) const;
  void read_panel(Range rows, Rows& buffer, Panel& panel) const;
  void write_panel(Range rows, const Panel& panel, const Line& factor, Rows& buffer) const;
  // Of the rows that write_panel left in `buffer`. `first` is the head's row 0.
  void write_residual(Range rows, const Rows& buffer, std::uint8_t* first,
                      std::int64_t stride) const;

 private:
  const TileMath& math_;
  DType dtype_;
  int channels_;
  std::int64_t row_stride_;
  std::int64_t row_bytes_;
  std::byte* data_;
};

// Neighbouring blocks of one head, which one thread finishes alone.
struct Item {
  int batch;
  int head;
  int slice;  // of the mask, for the head or its first query head
  Range blocks;
};

enum class InLanes : std::uint8_t { kRows, kKeys };

// Fills `mask`, unless the tile is empty: then it returns false.
bool mask_live_tile(const Plan& plan, int slice, int row_block, int key_tile, InLanes in_lanes,
                    TileMask& mask);

// The blocks of the streamed axis that may make a live tile with one of `blocks`.
Range streamed_blocks(const Plan& plan, int slice, Range blocks, InLanes in_lanes);

// The rows of a block, or the keys of a tile.
inline Range extent_of(const Plan& plan, int slice, int block, InLanes axis) {
  return axis == InLanes::kRows ? plan.row_block(slice, block).rows
                                : plan.key_tile(slice, block).keys;
}

// Calls `visit(block, streamed, mask)` for each live tile, where `block` counts from the first of
// `blocks`, and `streamed` is what `fetch(rows or keys)` returned for the tile's other axis.
template <class Fetch, class Visit>
void for_each_live_tile(const Plan& plan, int slice, Range blocks, InLanes in_lanes, Fetch fetch,
                        Visit visit) {
  const bool by_rows = in_lanes == InLanes::kRows;
  const Range others = streamed_blocks(plan, slice, blocks, in_lanes);
  TileMask mask;
  for (int other = others.begin; other < others.end; ++other) {
    decltype(fetch(Range{})) streamed{};
    bool fetched = false;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int row_block = by_rows ? block : other;
      const int key_tile = by_rows ? other : block;
      if (!mask_live_tile(plan, slice, row_block, key_tile, in_lanes, mask)) continue;
      if (!fetched)
        streamed = fetch(extent_of(plan, slice, other, by_rows ? InLanes::kKeys : InLanes::kRows));
      fetched = true;
      visit(block - blocks.begin, streamed, mask);
    }
  }
}

// Calls `run(item, scratch)` on all threads, until every block of every head is done: query heads
// if rows lie in the lanes, and else KV heads. No block's result depends on its item or thread.
template <class Scratch, class Run>
void for_each_item(const Plan& plan, const Extents& size, InLanes in_lanes, Run run) {
  const int heads = in_lanes == InLanes::kRows ? size.heads : size.kv_heads;
  const auto blocks_in = [&](int slice) {
    const mask::Counts counts = plan.counts(slice);
    return in_lanes == InLanes::kRows ? counts.row_blocks : counts.key_tiles;
  };
  int block_count = 0;
  for (int slice = 0; slice < plan.slice_count(); ++slice)
    block_count = max_of(block_count, blocks_in(slice));
  const std::int64_t all_heads = std::int64_t{size.batch} * heads;
  const std::int64_t max_threads = omp_get_max_threads();
  const int item_size = static_cast<int>(
      clamp_to<std::int64_t>(all_heads * block_count / (2 * max_threads), 1, kBlocksPerItem));
  const int per_head = ceil_div(block_count, item_size);
  const std::int64_t item_count = all_heads * per_head;
  const PerThread<Scratch> scratch(size);

#pragma omp parallel for schedule(dynamic) if (item_count > 1)
  for (std::int64_t index = 0; index < item_count; ++index) {
    const auto entry = static_cast<int>(index / per_head / heads);
    const auto head = static_cast<int>(index / per_head % heads);
    const int slice = plan.slice_of(entry, head * (size.heads / heads), size.heads);
    const int rank = static_cast<int>(index % per_head);
    // Longest first, if the mask is causal.
    const int first = (in_lanes == InLanes::kRows ? per_head - 1 - rank : rank) * item_size;
    const Range blocks{first, min_of(first + item_size, blocks_in(slice))};
    if (!blocks.empty()) run(Item{entry, head, slice, blocks}, scratch.own());
  }
}

// The keys and values of one tile.
struct KeysAndValues {
  Matrix keys;
  Matrix values;
};

// A call's operands by head.
struct Heads {
  const TileMath& math;
  const ForwardProblem& problem;
  int batch;

  // `operand` has the channels of q and k, or those of v and out.
  [[nodiscard]] HeadView like_keys(const Operand& operand, int head) const {
    return {math, problem.dtype, operand, batch, head, problem.size.head_dim};
  }
  [[nodiscard]] HeadView like_values(const Operand& operand, int head) const {
    return {math, problem.dtype, operand, batch, head, problem.size.value_dim};
  }

  [[nodiscard]] KeysAndValues read_for(int query_head, Range keys,
                                       std::array<Rows, 2>& buffers) const {
    const int head = query_head / problem.size.group_size();
    return {like_keys(problem.k, head).read(keys, buffers[0]),
            like_values(problem.v, head).read(keys, buffers[1])};
  }

  // Where a query head's first row lies in an array shaped like lse.
  [[nodiscard]] std::int64_t statistics_offset(int head) const {
    return (std::int64_t{batch} * problem.size.heads + head) * problem.size.q_len;
  }
};

}  // namespace tilesieve::attn::cpu
