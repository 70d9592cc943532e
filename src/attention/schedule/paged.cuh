// The work items of a paged call. One is a block of a request's rows, for the query heads that are
// packed together, with its key tiles or a split of them. The host knows only the shapes: a small
// kernel (paged_planner.cuh) reads the lengths, and lists the requests in the workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/kv/paged_rows.cuh"
#include "attention/schedule/forward.cuh"
#include "attention/score/scale.cuh"
#include "attention/serving/problem.hpp"

namespace tilesieve::attn {

// What the planner says of the whole call.
struct alignas(16) PagedSummary {
  int tickets;
  int split_tokens;
  int drawn;       // the tickets' counter
  int complaints;  // not 0 once a kernel has met a bad value
};

// In the order of their tickets.
struct alignas(16) ListedRequest {
  int first_ticket;
  int owner;  // as KeyOwner::request
  int splits;
  int first_part;  // of its partial results, which are [tokens, heads, splits]
  Request request;
  int unused;
};

// A token whose partial results need merging.
struct alignas(16) SplitToken {
  int token;
  int splits;
  int first_part;
};

// What the steps of an item need, besides its rows.
struct alignas(16) PagedKeys {
  KeyOwner owner;
  int to_position;  // from a row's number to its place among the keys
  int splits;
  std::uint32_t is_tree;
  std::uint32_t has_one_reader;
  // A ScoreScale that includes the keys' scale; and the values' scale.
  float to_exponent;
  float to_tanh;
  float gain;
  float unused;
};

struct PagedItem {
  ItemRows rows;  // its `split` also moves the rows' partial results to their place
  PagedKeys keys;
  mask::Range tiles;  // never empty: one past the last key gives rows their zeros
  mask::Range whole;  // keys that all its rows see
};

struct PagedSchedule {
  static constexpr int kMostSplits = 128;

  Requests requests;
  Pages keys, values;
  ScoreScale scale;
  mask::Tiling tiling;
  int heads;
  int units;   // packs of heads
  int blocks;  // that the schedule is balanced for. It does not follow the card.
  int most_splits;
  int most_parts;    // that the workspace holds
  float split_cost;  // in tiles: one to start, and the bytes of its partial results

  PagedSummary* summary;
  ListedRequest* listed;  // [requests + 1]
  Sight* sights;          // [tokens], with draft trees
  SplitToken* split_tokens;

  // `reserve(bytes)` hands out the workspace.
  template <class Reserve>
  static PagedSchedule of(const PagedProblem& problem, mask::TileShape tile, int segment_tiles,
                          int blocks, Reserve reserve) {
    const Extents& size = problem.forward.size;
    const Requests& requests = problem.requests;
    const mask::Tiling tiling{.tile = tile,
                              .packing = mask::HeadPacking::of(size.group_size()),
                              .segment_tiles = segment_tiles};
    const int rows = size.q_len * size.heads;
    const int by_length =
        ceil_div(requests.capacity, max_of(segment_tiles, kLeastSplitTiles) * tile.keys);
    // Segments have a fixed length, so a long request has many. Invariance allows no other splits.
    const bool splits =
        problem.may_split && (segment_tiles > 0 || !problem.forward.batch_invariant);
    const int allowed = !splits ? 1 : segment_tiles > 0 ? UINT16_MAX : kMostSplits;
    const int most_splits = std::clamp(std::min(by_length, (1 << 30) / rows), 1, allowed);
    const int room = (segment_tiles > 0 ? 8 : 4) * kNominalBlocks * tile.rows;
    const int most_parts = most_splits == 1 ? 0 : std::min(rows * most_splits, room);
    const auto array = [&]<class T>(T*, std::size_t count) {
      return static_cast<T*>(reserve(count * sizeof(T)));
    };
    PagedSchedule schedule{requests,
                           problem.keys,
                           problem.values,
                           ScoreScale::of(problem.forward),
                           tiling,
                           size.heads,
                           size.heads / tiling.packing.heads(),
                           blocks,
                           most_splits,
                           most_parts,
                           split_cost_of(problem, tile)};
    schedule.summary = array(schedule.summary, 1);
    schedule.listed = array(schedule.listed, requests.count + 1);
    schedule.sights = array(schedule.sights, requests.parents.is_given() ? size.q_len : 0);
    schedule.split_tokens = array(schedule.split_tokens, schedule.most_split_tokens());
    return schedule;
  }

  static float split_cost_of(const PagedProblem& problem, mask::TileShape tile) {
    const Extents& size = problem.forward.size;
    const int rows =
        std::min(size.q_len * size.group_size() / max_of(problem.requests.count, 1), tile.rows);
    const int key_bytes = problem.keys.row_bytes() +
                          (problem.values.lies_in(problem.keys) ? 0 : problem.values.row_bytes());
    const int written_and_read = 2 * int{sizeof(float)} * rows * size.value_dim;
    return 1 + static_cast<float>(written_and_read) / static_cast<float>(key_bytes * tile.keys);
  }

  [[nodiscard]] int most_split_tokens() const {
    return std::min(most_parts / 2 / heads, requests.tokens);
  }

  // Covers the tickets of most calls.
  [[nodiscard]] int usual_tickets() const {
    const std::int64_t items =
        std::int64_t{units} * (plan().blocks_for(requests.tokens) + requests.count);
    return static_cast<int>(std::min<std::int64_t>(
        {items * most_splits, items + kSplitsPerBlock * blocks, std::int64_t{1} << 30}));
  }

  [[nodiscard]] TS_HOST_DEVICE mask::Plan plan() const { return {.tiling = tiling}; }

  // Tiles start at multiples of their length, as those of a sequence do in training.
  [[nodiscard]] static TS_DEVICE mask::Range tiles_of(mask::Range seen, int tile_keys) {
    if (seen.empty()) return {};
    return {seen.begin / tile_keys, ceil_div(seen.end, tile_keys)};
  }

  // By a whole warp. The tile is the schedule's own, for the compiler to know.
  template <int kRows, int kKeys>
  [[nodiscard]] TS_DEVICE PagedItem item(int ticket) const {
    const ListedRequest entry =
        hw::load_global(listed + hw::last_passing<hw::WarpTeam>(requests.count + 1, [&](int each) {
                          return hw::load_global(&listed[each].first_ticket) <= ticket;
                        }));
    const Request& request = entry.request;
    const mask::Plan shape{.tiling = {{kRows, kKeys}, tiling.packing}};
    const int row_blocks = shape.blocks_for(request.rows.size());

    // Heads that run together read neighbouring bytes. In a chunk only a few do, so that their keys
    // stay in L2 for its other blocks. The last block has the most keys, and comes first.
    constexpr int kFewUnits = 4;
    const unsigned together = row_blocks > 1 && units % kFewUnits == 0 ? kFewUnits : units;
    const unsigned own = ticket - entry.first_ticket;
    const unsigned piece = own / together;
    const unsigned block = piece / entry.splits;
    const unsigned round = block / row_blocks;
    const int split = piece - block * entry.splits;
    const int head = (own + (round - piece) * together) * tiling.packing.heads();
    const mask::RowBlock rows = shape.unmasked_block({request.rows, {}, request.rows.begin},
                                                     (round + 1) * row_blocks - 1 - block);

    const mask::Range all = tiles_of(requests.seen_by_any(request, rows.rows), kKeys);
    const auto edge = [&](unsigned each) -> int {
      return all.begin + all.size() * each / entry.splits;
    };
    const int past = ceil_div(request.length, kKeys);
    mask::Range tiles{edge(split), edge(split + 1)};
    if (tiling.segment_tiles > 0 && entry.splits > 1) {
      constexpr int kTiles = segment_tiles_for(kKeys);
      const int segment =
          tiles_of(requests.seen_by_any(request, request.rows), kTiles * kKeys).begin + split;
      tiles = mask::intersection(all, {segment * kTiles, (segment + 1) * kTiles});
    }

    const int kv_heads = static_cast<int>(keys.tensor.shape[2]);
    const int kv_head = static_cast<unsigned>(head) / (static_cast<unsigned>(heads) / kv_heads);
    const float key_scale = keys.scales.at(kv_head);
    constexpr float kLeastFactor = 0x1p-126F;  // a hidden score times 0 would be NaN
    return {.rows = {0, head, rows.rows, rows.first_slab,
                     entry.first_part + split - request.rows.begin * heads * entry.splits},
            .keys = {{entry.owner, kv_head, requests.seen_by_any(request, request.rows)},
                     request.position_of(0),
                     entry.splits,
                     requests.is_tree(request) && request.rows.size() > 1,
                     row_blocks == 1 && units == kv_heads,
                     max_of(scale.to_exponent * (scale.capped ? 1 : key_scale), kLeastFactor),
                     scale.to_tanh * key_scale,
                     values.scales.at(kv_head)},
            .tiles = tiles.empty() ? mask::Range{past, past + 1} : tiles,
            .whole = requests.seen_by_all(request, rows.rows)};
  }
};

template <int kKeys>
TS_DEVICE bool is_partial(int tile, mask::Range whole) {
  return tile * kKeys < whole.begin || (tile + 1) * kKeys > whole.end;
}

}  // namespace tilesieve::attn
