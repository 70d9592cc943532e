// How the keys of a block of rows are cut (split-KV): into splits, which fill the GPU when there
// are few queries, or into segments, whose places are the same in every call.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/schedule/tickets.cuh"

namespace tilesieve::attn {

inline constexpr int kLeastSplitTiles = 2;
// For each block, about this many splits even out the end of the kernel.
inline constexpr int kSplitsPerBlock = 4;

// In tiles, where each block's `share` of the call is known.
TS_DEVICE float split_length_for(float share) {
  constexpr float kShort = 8;  // shorter ones are made only to give every block one
  return max_of(share / kSplitsPerBlock, clamp_to<float>(share, kLeastSplitTiles, kShort));
}

// The splits of each item. Under a mask only the device knows their lengths, and this is the most.
inline int splits_of(const ForwardProblem& problem, const mask::Tiling& tiling) {
  constexpr int kMostSplits = 64;
  constexpr int kItemCost = 1;  // in tiles, like the next
  constexpr int kMergeCost = 2;
  const Extents& size = problem.size;
  if (size.q_len > kFewQueries || !problem.may_split_keys()) return 1;
  const mask::Plan shape{.tiling = tiling};
  const int sequences = std::clamp(problem.masking.sequences.value_or(1), 1, size.q_len);
  const std::int64_t rows = std::int64_t{size.batch} * size.heads * size.q_len;
  const std::int64_t items = std::int64_t{size.batch} * size.heads / tiling.packing.heads() *
                             sequences * shape.blocks_for(ceil_div(size.q_len, sequences));
  const int tiles = shape.tiles_for(ceil_div(size.kv_len, sequences));
  int least = 1;
  if (problem.masking.form == Masking::kIntervals && size.batch * sequences > 1) {
    // A sequence of kSkew times the mean length must not outlast the others.
    constexpr int kSkew = 8;
    constexpr std::int64_t kMostPartialRows = 1 << 17;
    const std::int64_t wanted = std::min<std::int64_t>(
        {ceil_div<std::int64_t>(kSkew * kSplitsPerBlock * kNominalBlocks, items),
         tiles / kLeastSplitTiles, kMostPartialRows / rows, kMostSplits});
    least = std::max(static_cast<int>(wanted), 1);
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

// With `batch_invariant`, Hopper's softmax starts afresh at fixed places in a sequence's keys, and
// the results are folded from first to last. One block may do that by itself, or each segment may
// be a split: the bits are the same. Shorter segments would cost training more, and longer ones
// leave SMs idle in decoding.
TS_HOST_DEVICE constexpr int segment_tiles_for(int tile_keys) { return 1024 / tile_keys; }

struct Segment {
  static constexpr std::uint8_t kFollows = 1;
  static constexpr std::uint8_t kPrecedes = 2;

  mask::Range tiles;
  std::uint8_t place;  // 0 if it is its item's only one

  // The one of `all` that begins at `tile`. The sequence begins at `origin`.
  template <int kTileKeys>
  static TS_DEVICE Segment at(int tile, mask::Range all, int origin) {
    constexpr int kTiles = segment_tiles_for(kTileKeys);
    const int end = min_of(origin + (quotient(tile - origin, kTiles) + 1) * kTiles, all.end);
    return {{tile, end},
            static_cast<std::uint8_t>((tile > all.begin ? kFollows : 0) |
                                      (end < all.end ? kPrecedes : 0))};
  }

  static TS_DEVICE bool is_last(std::uint8_t place) { return (place & kPrecedes) == 0; }
  [[nodiscard]] TS_DEVICE bool is_last() const { return is_last(place); }
};

}  // namespace tilesieve::attn
