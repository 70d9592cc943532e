// The forward kernel's producers when keys and values come from pages.
#pragma once

#include <bit>
#include <cstdint>

#include "attention/sm90/forward/paged_layout.cuh"
#include "attention/sm90/forward/support.cuh"

namespace tilesieve::attn::sm90 {

// Takes tickets, queues their items, and loads their queries.
template <class F>
TS_DEVICE void schedule_requests(const PagedParams& params, typename F::SharedMemory& shared) {
  const PagedSchedule& schedule = params.paged;
  QueueWriter queue(shared.queue.runs);
  hw::RingWriter queries(shared.query_ring);
  // All other roles wait for the first step.
  hw::wait_for_previous_kernel();
  const int tickets = hw::load_global(&schedule.summary->tickets);
  int parity = 0;
  unsigned number = 0;
  for (int ticket = hw::block_index(); ticket < tickets;) {
    const PagedItem item = schedule.item<F::kRows, F::kKeys>(ticket);
    // A ticket taken early might have gone to a block that is free sooner.
    const bool awaited = item.tiles.size() > TileRun::kStepsAhead;
    for (Segment segment{item.tiles};; segment.tiles.begin = segment.tiles.end) {
      if (params.running_sums != nullptr)
        segment = Segment::at<F::kKeys>(segment.tiles.begin, item.tiles, 0);
      shared.places.store(
          number, params.results, item.rows,
          KeyPart::of(item.rows.split, item.keys.splits, item.keys.splits, segment.place));
      shared.paged_keys.store(number, item.keys);
      const mask::Range tiles = segment.tiles;
      for (int base = tiles.begin; base < tiles.end; base += hw::kWarpSize) {
        const int tile = base + hw::lane_index();
        TileRun run = TileRun::of(
            StepFlags::of(base == tiles.begin, base + hw::kWarpSize >= tiles.end), base * F::kKeys,
            tile < tiles.end, is_partial<F::kKeys>(tile, item.whole), false);
        if (awaited && run.flags.last() && segment.is_last()) run.flags.bits |= TileRun::kAwaited;
        queue.push(run);
        if (!run.flags.first()) continue;
        // The item before may free its queries only once the math warps have seen this run.
        const int stage = queries.acquire();
        if (hw::elect_one()) {
          if (F::kReadsQueries && number > 0) hw::fence_async_shared();
          hw::arrive_expecting(queries.filled(), F::QueryTile::kBytes);
          load_queries<F>(params, item.rows, shared.queries[stage], queries.filled());
        }
        queries.skip();
      }
      ++number;
      if (segment.is_last()) break;
    }
    if (awaited) {
      // Survives "skip wait": an early ticket only balances the blocks less well.
      hw::wait(shared.queue.nearly_loaded, parity);
      parity ^= 1;
    }
    ticket = hw::block_count() + hw::shuffle(draw_ticket(&schedule.summary->drawn), 0);
  }
  // Survives "skip sync_warp": the lane that writes this step also arrives.
  queue.push({.flags = {StepFlags::kStop}, .live = 1});
}

// The loaders take the tiles in rotation, in the order in which the math warps free them: a step's
// keys, and then the values of the step before it. So a warp that waits for its own copies, or
// converts them, holds up no other tile. With no more warps than stages, each stage that a warp
// acquires tells it that its next one is less than two laps behind, as a wait by parity needs.
template <class F>
class PageLoader {
 public:
  TS_DEVICE PageLoader(const PagedParams& params, typename F::SharedMemory& shared, int loader)
      : params_(params), shared_(shared), loader_(loader) {}

  TS_DEVICE void run() {
    ForwardSteps<Readers::kWarp, F> steps(shared_.queue);
    Writer keys(shared_.key_ring);
    Writer values(shared_.value_ring);
    Reader landed_keys(shared_.landed_keys);
    Reader landed_values(shared_.landed_values);
    Step before{};
    const int loaders = F::loaders_of(params_);
    int until_lap = loaders == F::kLoaders ? F::kKeyStages : -1;
    for (int turn = loader_;; turn += (turn < F::kTilesPerStep ? loaders : 0) - F::kTilesPerStep) {
      const ForwardStep next = steps.next();
      if (loader_ == 0) steps.report_progress();
      const Step step{before.items + (next.flags.first() ? 1 : 0), next.first_key};
      if constexpr (F::kLoaders == 2 * F::kKeyStages - 1) {
        // The first lap's last values tell nothing, since their stage is free from the start.
        if (turn == 1 && until_lap == 0) hw::wait(shared_.key_ring.emptied[0], 0);
        until_lap = max_of(until_lap - 1, -1);
      }
      if (turn == 0 && next.flags.stop()) {
        // The math warps wait for a step's keys before they look whether there is one.
        keys.acquire();
        if (hw::elect_one()) {
          hw::arrive(F::wideners_of(params_) > 0 ? shared_.landed_keys.filled[keys.stage()]
                                                 : keys.filled());
        }
      } else if (turn == 0 || (turn < F::kTilesPerStep && before.items > 0)) {
        const bool is_keys = F::kValuesInKeys || turn == 0;
        load(is_keys, is_keys ? Step{step} : Step{before}, is_keys ? keys : values,
             is_keys ? landed_keys : landed_values);
      }
      if (next.flags.stop()) return;
      keys.skip();
      landed_keys.skip();
      if (before.items > 0) {
        values.skip();
        landed_values.skip();
      }
      before = step;
    }
  }

 private:
  using Writer = hw::RingWriter<F::kKeyStages>;
  using Reader = hw::RingReader<F::kKeyStages>;
  using Gathered = PagedRows<typename F::Element, F::kKeys, F::kKeys, F::KeyTile::kPanels>;
  static_assert(F::kSupportGroups == 1 || std::has_single_bit(unsigned{F::kKeys}));
  static_assert(F::kLoaders >= 3 && F::KeyTile::kPanels >= F::ValueTile::kPanels);

  struct Step {
    unsigned items;  // that have started, its own included
    int first_key;
  };

  TS_DEVICE void load(bool is_keys, Step step, Writer ring, Reader landings) {
    const PagedKeys item = shared_.paged_keys.load(step.items - 1);
    const Pages& cache = is_keys ? params_.paged.keys : params_.paged.values;
    const int stage = ring.stage();
    const TileRows tile = is_keys ? TileRows::of(shared_.key_tile(stage))
                                  : TileRows::of(shared_.output.values[stage]);
    hw::Barrier& landed =
        cache.is_fp8() ? (is_keys ? shared_.landed_keys : shared_.landed_values).filled[stage]
                       : ring.filled();
    // TMA can end a box with the keys, but not begin one with the window.
    if (params_.box_rows > 0 && step.first_key >= item.owner.keys.begin) {
      const RowMap& map = is_keys ? params_.maps.k : params_.maps.v;
      const RowCorner corner = find_box(map, item.owner, step.first_key);
      ring.acquire();
      const auto eviction = item.has_one_reader != 0 ? hw::Eviction::kFirst : hw::Eviction::kNormal;
      // The loaders of wider tiles lack the registers.
      if (F::kHeadDim <= 128 && 4 * params_.box_rows <= F::kKeys) {
        load_boxes<4>(map, corner, tile, cache.panels_apart(), landed, eviction);
      } else {
        load_boxes<1>(map, corner, tile, cache.panels_apart(), landed, eviction);
      }
    } else {
      Gathered rows(params_.paged.requests, cache, item.owner, step.first_key, complaints());
      ring.acquire();
      rows.copy_to(tile);
      hw::wait_copies<0>();
      if (!cache.is_fp8()) hw::fence_async_shared();
      hw::arrive_as_warp(landed);
    }
    if (F::kWideners > 0 || !cache.is_fp8()) return;
    landings.wait_filled();
    Gathered::widen(tile);
    hw::fence_async_shared();
    ring.publish_as_warp();
  }

  [[nodiscard]] TS_DEVICE int* complaints() const { return &params_.paged.summary->complaints; }

  // Each lane finds one of the tile's boxes.
  [[nodiscard]] TS_DEVICE RowCorner find_box(const RowMap& map, const KeyOwner& owner,
                                             int first_key) const {
    const int top = hw::lane_index() * params_.box_rows;
    const int key = top < F::kKeys ? first_key + top : -1;
    const CacheSlot slot = find_slots<1>(params_.paged.requests, owner, key, 0, complaints())[0];
    const int offset = slot.page < 0 ? 0 : slot.offset;
    const int rows = slot.page < 0 ? 0 : min_of(owner.keys.end - key, params_.box_rows);
    return map.corner(max_of(slot.page, 0), {offset, offset + rows}, owner.kv_head);
  }

  // kAtOnce boxes at a time, since a shuffle and a branch take far longer than to issue a copy.
  template <int kAtOnce>
  TS_DEVICE void load_boxes(const RowMap& map, const RowCorner& own, const TileRows& tile,
                            int panels_apart, hw::Barrier& landed, hw::Eviction eviction) const {
    const int box_rows = params_.box_rows;
    const int panels = panels_apart == 1 ? tile.panels : ceil_div(tile.panels, 2);
    if (hw::elect_one()) hw::arrive_expecting(landed, panels * F::KeyTile::kPanelBytes);
    const int head = hw::uniform(own[1]);
    TS_NO_UNROLL
    for (int first = 0; first * box_rows < F::kKeys; first += kAtOnce) {
      hw::Array<RowCorner, kAtOnce> corners;
      TS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        corners[i] = {0, head, hw::shuffle(own[2], first + i), hw::shuffle(own[3], first + i),
                      own[4]};
      }
      if (!hw::elect_one()) continue;
      TS_UNROLL
      for (int panel = 0; panel < F::KeyTile::kPanels; ++panel) {
        if (panel >= panels) break;
        TS_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const int top = (first + i) * box_rows;
          corners[i][0] = panel * F::KeyTile::kPanelColumns;
          const int row = panel * panels_apart * F::kKeys + top;
          hw::tma_load(tile.first + row * TileRows::kRowBytes, map.map(), corners[i], landed,
                       eviction);
        }
      }
    }
  }

  const PagedParams& params_;
  typename F::SharedMemory& shared_;
  int loader_;
};

}  // namespace tilesieve::attn::sm90
