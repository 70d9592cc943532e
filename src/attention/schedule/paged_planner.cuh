// Plans a paged call on the device. It cuts all requests' keys into splits of like length, so that
// one long request does not hold the card, and lists the longest first.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/paged.cuh"
#include "attention/serving/bad_values.hpp"
#include "hw/for_each.cuh"

namespace tilesieve::attn {

// One block, with a thread for each request. `kNextStartsEarly` needs Hopper.
template <bool kNextStartsEarly>
class PagedPlanner {
  // Sums over requests. They are floats because they may be large.
  struct alignas(16) Work {
    float steps;
    float parts;  // partial results, if every tile or segment that may be a split were one
    float bad_values;
    float items;
    float longest;  // of the items, in tiles; infinite if one may not be split

    TS_DEVICE void add(const Work& other) {
      steps += other.steps;
      parts += other.parts;
      bad_values += other.bad_values;
      items += other.items;
      longest = hw::max(longest, other.longest);
    }
  };

  struct alignas(16) Share {
    int length;  // of its items, in tiles
    int tickets;
    int parts;
    int split_tokens;

    TS_DEVICE void add(const Share& other) {
      tickets += other.tickets;
      parts += other.parts;
      split_tokens += other.split_tokens;
    }
  };

 public:
  using Params = PagedSchedule;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "paged_planner";

  struct SharedMemory {
    hw::Shared<Work> work[kWarps];
    hw::Shared<Share> shares[kThreads];
  };

  static void launch(const PagedSchedule& schedule, Stream stream) {
    hw::launch<PagedPlanner>(1, schedule, stream);
    if (schedule.requests.parents.is_given())
      hw::for_each(schedule.requests.tokens, TraceAncestors{schedule}, stream);
  }

  static TS_DEVICE void run(const PagedSchedule& schedule, SharedMemory& shared) {
    if constexpr (kNextStartsEarly) hw::let_next_kernel_start();
    const Work work = survey(schedule, shared, 0);
    Share total{};
    if (work.bad_values == 0) {
      const int length = split_length(schedule, shared, work);
      for (int first = 0; first <= schedule.requests.count; first += kThreads) {
        if (first > 0) hw::sync_block();
        list_requests(schedule, shared, first, length, total);
      }
    }
    if (hw::thread_index() == 0) {
      hw::store_global(schedule.summary,
                       {total.tickets, total.split_tokens, 0, work.bad_values == 0 ? 0 : 1});
    }
  }

  struct TraceAncestors {
    static constexpr const char* kName = "paged_trees";
    PagedSchedule schedule;

    TS_DEVICE void operator()(std::int64_t index) const {
      const Requests& requests = schedule.requests;
      const auto token = static_cast<int>(index);
      if (!requests.has_good_parent(token)) hw::atomic_add(&schedule.summary->complaints, 1);
      hw::store_global(schedule.sights + token,
                       requests.sight_of(requests.at(requests.owner_of(token)), token));
    }
  };

 private:
  struct Extent {
    int items;   // before any is split
    int tiles;   // of each, at most
    int pieces;  // its segments, or else its tiles
    bool may_split;

    TS_DEVICE Extent(const PagedSchedule& schedule, const Request& request) {
      const mask::Range seen = schedule.requests.seen_by_any(request, request.rows);
      const int keys = schedule.tiling.tile.keys;
      const int segment_tiles = schedule.tiling.segment_tiles;
      items = schedule.units * schedule.plan().blocks_for(request.rows.size());
      pieces = tiles = PagedSchedule::tiles_of(seen, keys).size();
      if (segment_tiles > 0) pieces = PagedSchedule::tiles_of(seen, segment_tiles * keys).size();
      may_split = request.rows.size() <= kFewQueries &&
                  schedule.most_splits >= (segment_tiles > 0 ? max_of(pieces, 2) : 2);
    }

    [[nodiscard]] TS_DEVICE int splits(const PagedSchedule& schedule, int length) const {
      if (!may_split || tiles <= length) return 1;
      if (schedule.tiling.segment_tiles > 0) return pieces;
      return min_of(ceil_div(tiles, length), schedule.most_splits);
    }
  };

  // Only requests of more than `length` tiles count as split.
  static TS_DEVICE Work survey(const PagedSchedule& schedule, SharedMemory& shared, int length) {
    const Requests& requests = schedule.requests;
    const ScalesCheck scales{schedule.keys, schedule.values};
    Work work{};
    for (int index = hw::thread_index(); index <= requests.count; index += kThreads) {
      const Request request = requests.at(index);
      const Extent extent(schedule, request);
      const int rows =
          extent.may_split && extent.tiles > length ? request.rows.size() * schedule.heads : 0;
      const bool is_good = requests.has_good_offset(index) && requests.has_good_length(index);
      work.add({static_cast<float>(extent.tiles) * static_cast<float>(extent.items),
                static_cast<float>(extent.pieces) * static_cast<float>(rows), is_good ? 0.F : 1.F,
                static_cast<float>(extent.items),
                extent.may_split ? static_cast<float>(extent.tiles) : kInfinity});
    }
    for (int index = hw::thread_index(); index < scales.count(); index += kThreads) {
      if (scales.is_bad(index)) ++work.bad_values;
    }
    TS_UNROLL
    for (int span = 1; span < hw::kWarpSize; span *= 2) {
      work.add({hw::shuffle_xor(work.steps, span), hw::shuffle_xor(work.parts, span),
                hw::shuffle_xor(work.bad_values, span), hw::shuffle_xor(work.items, span),
                hw::shuffle_xor(work.longest, span)});
    }
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.work[warp]), work);
    hw::sync_block();
    Work all{};
    TS_UNROLL
    for (const auto& each : shared.work) all.add(hw::load_shared<Work>(hw::address_of(each)));
    return all;
  }

  // Requests of like length need no short splits to even out the end. This returns a longer
  // `length` whose waves surely end before those splits could. A lane tries each number of splits.
  static TS_DEVICE float in_whole_waves(const PagedSchedule& schedule, const Work& work,
                                        float length) {
    const auto blocks = static_cast<float>(schedule.blocks);
    const auto splits = static_cast<float>(hw::lane_index() + 1);
    const float own = ceilf(work.longest / splits);
    const float time =
        ceilf(work.items * splits / blocks) * (own + (splits > 1 ? schedule.split_cost : 1));
    const float to_beat = work.steps / blocks * (1 + schedule.split_cost / length);
    const bool wins = own > length && time < to_beat;
    // Floats above zero order as their bits do.
    const int best = hw::warp_min(wins ? same_bits<int>(time) : INT32_MAX);
    return same_bits<float>(
        hw::warp_max(same_bits<int>(wins && same_bits<int>(time) == best ? own : length)));
  }

  // In tiles. Longer requests are split, and their partial results must fit the workspace.
  static TS_DEVICE int split_length(const PagedSchedule& schedule, SharedMemory& shared,
                                    const Work& work) {
    const auto room = static_cast<float>(max_of(schedule.most_parts, 1));
    const auto in_tiles = [](float length) {
      return static_cast<int>(ceilf(min_of<float>(length, mask::kMaxLength)));
    };
    float length = split_length_for(work.steps / static_cast<float>(schedule.blocks));
    if (schedule.tiling.segment_tiles > 0) {
      float parts = work.parts;
      while (parts > room) {
        length *= 2;
        hw::sync_block();
        parts = survey(schedule, shared, in_tiles(length)).parts;
      }
      return in_tiles(length);
    }
    length = in_whole_waves(schedule, work, length);
    if (schedule.most_parts < schedule.requests.tokens * schedule.heads * schedule.most_splits) {
      // A request gets fewer than 2 * tiles / length splits.
      constexpr float kTwoAndRounding = 2.05F;
      length = max_of(length, kTwoAndRounding * work.parts / room);
    }
    return in_tiles(length);
  }

  // Sorts kThreads requests from `first` by counting, and adds them to `total`.
  static TS_DEVICE void list_requests(const PagedSchedule& schedule, SharedMemory& shared,
                                      int first, int length, Share& total) {
    const int thread = hw::thread_index();
    const int count = min_of(schedule.requests.count + 1 - first, kThreads);
    const Request request = thread < count ? schedule.requests.at(first + thread) : Request{};
    const Extent extent(schedule, request);
    const int splits = extent.splits(schedule, length);
    const int tokens = splits > 1 ? request.rows.size() : 0;
    const Share own{ceil_div(extent.tiles, splits), extent.items * splits,
                    tokens * schedule.heads * splits, tokens};
    hw::store_shared(hw::address_of(shared.shares[thread]), own);
    hw::sync_block();
    if (thread >= count) return;

    Share before = total;
    int rank = first;
    for (int each = 0; each < count; ++each) {
      const auto other = hw::load_shared<Share>(hw::address_of(shared.shares[each]));
      total.add(other);
      if (other.length + (each < thread ? 1 : 0) <= own.length) continue;
      before.add(other);
      ++rank;
    }
    const Requests& requests = schedule.requests;
    const auto owner = static_cast<int>(
        requests.is_packed() ? requests.first_packed_key(first + thread) : first + thread);
    hw::store_global(schedule.listed + rank,
                     {before.tickets, owner, splits, before.parts, request});
    for (int token = 0; token < tokens; ++token) {
      hw::store_global(
          schedule.split_tokens + before.split_tokens + token,
          {request.rows.begin + token, splits, before.parts + token * schedule.heads * splits});
    }
  }
};

}  // namespace tilesieve::attn
