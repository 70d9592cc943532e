// Plans a paged call on the device. It cuts all requests' keys into splits of like length, so that
// one long request does not hold the card, and lists the longest first.
#pragma once

#include <cmath>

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
    float parts;  // partial results, if every tile that may be a split were one
    float bad_values;
    float unused;

    TS_DEVICE void add(const Work& other) {
      steps += other.steps;
      parts += other.parts;
      bad_values += other.bad_values;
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
    const Work work = survey(schedule, shared);
    Share total{};
    if (work.bad_values == 0) {
      const int length = split_length(schedule, work);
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
    int items;  // before any is split
    int tiles;  // of each, at most
    bool may_split;

    TS_DEVICE Extent(const PagedSchedule& schedule, const Request& request)
        : items(schedule.units * schedule.plan().blocks_for(request.rows.size())),
          tiles(PagedSchedule::tiles_of(schedule.requests.seen_by_any(request, request.rows),
                                        schedule.tiling.tile.keys)
                    .size()),
          may_split(request.rows.size() <= kFewQueries && schedule.most_splits > 1) {}
  };

  static TS_DEVICE Work survey(const PagedSchedule& schedule, SharedMemory& shared) {
    const Requests& requests = schedule.requests;
    const ScalesCheck scales{schedule.keys, schedule.values};
    Work work{};
    for (int index = hw::thread_index(); index <= requests.count; index += kThreads) {
      const Request request = requests.at(index);
      const Extent extent(schedule, request);
      const auto tiles = static_cast<float>(extent.tiles);
      const int rows = extent.may_split ? request.rows.size() * schedule.heads : 0;
      const bool is_good = requests.has_good_offset(index) && requests.has_good_length(index);
      work.add({tiles * static_cast<float>(extent.items), tiles * static_cast<float>(rows),
                is_good ? 0.F : 1.F});
    }
    for (int index = hw::thread_index(); index < scales.count(); index += kThreads) {
      if (scales.is_bad(index)) ++work.bad_values;
    }
    TS_UNROLL
    for (int span = 1; span < hw::kWarpSize; span *= 2) {
      work.add({hw::shuffle_xor(work.steps, span), hw::shuffle_xor(work.parts, span),
                hw::shuffle_xor(work.bad_values, span)});
    }
    const int warp = hw::warp_index();
    if (hw::lane_index() == 0) hw::store_shared(hw::address_of(shared.work[warp]), work);
    hw::sync_block();
    Work all{};
    TS_UNROLL
    for (const auto& each : shared.work) all.add(hw::load_shared<Work>(hw::address_of(each)));
    return all;
  }

  // In tiles. A request that is longer gets fewer than 2 * tiles / length splits, which bounds the
  // partial results.
  static TS_DEVICE int split_length(const PagedSchedule& schedule, const Work& work) {
    constexpr float kTwoAndRounding = 2.05F;
    const float share = work.steps / static_cast<float>(schedule.blocks);
    float length = max_of(share / PagedSchedule::kItemsPerBlock,
                          min_of<float>(share, PagedSchedule::kShortTiles));
    if (schedule.most_parts < schedule.requests.tokens * schedule.heads * schedule.most_splits) {
      length = max_of(length, kTwoAndRounding * work.parts /
                                  static_cast<float>(max_of(schedule.most_parts, 1)));
    }
    return static_cast<int>(
        ceilf(clamp_to<float>(length, PagedSchedule::kLeastTiles, mask::kMaxLength)));
  }

  // Sorts kThreads requests from `first` by counting, and adds them to `total`.
  static TS_DEVICE void list_requests(const PagedSchedule& schedule, SharedMemory& shared,
                                      int first, int length, Share& total) {
    const int thread = hw::thread_index();
    const int count = min_of(schedule.requests.count + 1 - first, kThreads);
    const Request request = thread < count ? schedule.requests.at(first + thread) : Request{};
    const Extent extent(schedule, request);
    const int splits =
        extent.may_split ? clamp_to(ceil_div(extent.tiles, length), 1, schedule.most_splits) : 1;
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
    hw::store_global(schedule.listed + rank,
                     {before.tickets, first + thread, splits, before.parts, request});
    for (int token = 0; token < tokens; ++token) {
      hw::store_global(
          schedule.split_tokens + before.split_tokens + token,
          {request.rows.begin + token, splits, before.parts + token * schedule.heads * splits});
    }
  }
};

}  // namespace tilesieve::attn
