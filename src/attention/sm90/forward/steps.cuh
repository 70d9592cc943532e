// How the forward kernel's work reaches its roles. Steps are queued 32 tiles at a time, so that
// most cost a reader a few register operations.
#pragma once

#include <cstdint>

#include "attention/common/results.cuh"
#include "attention/schedule/forward.cuh"
#include "attention/sm90/step_queue.cuh"

namespace tilesieve::attn::sm90 {

struct alignas(16) TileRun {
  // The scheduler takes its next ticket when the loader is kStepsAhead from this run's end.
  static constexpr std::uint32_t kAwaited = StepFlags::kFirstFree;
  static constexpr std::uint32_t kDescends = 2 * kAwaited;  // its tiles go from last to first
  static constexpr int kStepsAhead = 4;
  static constexpr int kCutsShift = 8;  // of the mask::Cuts of all its tiles

  StepFlags flags;  // whether it is its item's first run, or the last
  // These have a bit for each tile.
  std::uint32_t live;     // it is a step; never 0
  std::uint32_t partial;  // some of its pairs are hidden
  std::uint32_t masked;   // some by intervals or bitmaps
  std::uint32_t edges;    // it is partial, or starts its item, or ends the run
  int first_key;

  // By a whole warp, with a tile to each lane.
  static TS_DEVICE TileRun of(StepFlags flags, int first_key, bool live, bool partial,
                              bool masked) {
    const std::uint32_t all = hw::ballot(live);
    const int lane = hw::lane_index();
    const bool is_edge = partial || (flags.first() && lane == 0) || all >> lane == 1;
    return {flags, all, hw::ballot(partial), hw::ballot(masked), hw::ballot(is_edge), first_key};
  }
};

struct ForwardQueue {
  static constexpr int kDepth = 2;
  // The math warps are concerned with three items, and the scheduler one that it has not yet
  // queued.
  static constexpr int kSlots = 8;
  static_assert(kSlots >= kDepth + 4);

  Queue<TileRun, kDepth> runs;
  ItemSlots<ItemRows, kSlots> rows;
  ItemSlots<ItemKeys, kSlots> keys;
  hw::Barrier nearly_loaded;
};

// Where each math warp's results go. Finding that would cost a math warp hundreds of cycles, in
// which its tensor core idles, so the scheduler does. Like ItemSlots, they need no barriers.
template <int kSlabs>
class SlabPlaces {
 public:
  // By a whole warp.
  TS_DEVICE void store(unsigned item, const RowResults& results, const ItemRows& rows,
                       const KeyPart& part, hw::Site site = {}) {
    const int slab = hw::lane_index();
    if (slab >= kSlabs) return;
    hw::store_shared(address(item, slab),
                     results.place_of(Slab::of(rows, results.packing, slab), part), site);
  }

  [[nodiscard]] TS_DEVICE SlabPlace load(unsigned item, int slab, hw::Site site = {}) const {
    return hw::load_shared<SlabPlace>(address(item, slab), site);
  }

 private:
  [[nodiscard]] TS_DEVICE hw::SharedAddress address(unsigned item, int slab) const {
    return hw::address_of(places_[item % ForwardQueue::kSlots][slab]);
  }

  hw::Shared<SlabPlace> places_[ForwardQueue::kSlots][kSlabs];
};

struct ForwardStep {
  static constexpr std::uint32_t kMasked = StepFlags::kFirstFree;

  StepFlags flags;
  int first_key;
};

template <Readers kReaders, class F>
class ForwardSteps {
 public:
  TS_DEVICE explicit ForwardSteps(ForwardQueue& queue) : queue_(queue), reader_(queue.runs.ring) {}

  TS_DEVICE ForwardStep next(hw::Site site = {}) {
    if (run_has_ended()) [[unlikely]] {
      start_run(site);
    }
    advance();
    return describe();
  }

  // The same in parts, for the roles that need to know little of most steps.
  [[nodiscard]] TS_DEVICE bool run_has_ended() const { return run_.live == 0; }

  TS_DEVICE StepFlags start_run(hw::Site site = {}) {
    run_ = pop<kReaders>(queue_.runs, reader_, site);
    return run_.flags;
  }

  // Whether the next step is its item's first, or no step.
  [[nodiscard]] TS_DEVICE StepFlags ahead() const { return run_.flags; }

  TS_DEVICE void make_all_edges() { run_.edges = ~0U; }
  TS_DEVICE void keep_only_masked() { run_.live &= run_.masked; }

  TS_DEVICE void advance() {
    tile_ = run_.live & -run_.live;
    run_.live ^= tile_;
  }

  [[nodiscard]] TS_DEVICE bool is_edge() const { return (run_.edges & tile_) != 0; }
  [[nodiscard]] TS_DEVICE bool is_last() const { return run_has_ended() && run_.flags.last(); }
  [[nodiscard]] TS_DEVICE int first_key() const { return key_of(tile_); }
  [[nodiscard]] TS_DEVICE int next_first_key() const { return key_of(run_.live); }

  // Once for a step.
  TS_DEVICE ForwardStep describe() {
    const std::uint32_t kept =
        StepFlags::kFirst | StepFlags::kStop | (run_has_ended() ? StepFlags::kLast : 0);
    const StepFlags flags{(run_.flags.bits & kept) |
                          ((run_.partial & tile_) != 0 ? StepFlags::kPartial : 0) |
                          ((run_.masked & tile_) != 0 ? ForwardStep::kMasked : 0)};
    run_.flags.bits &= ~StepFlags::kFirst;
    return {flags, first_key()};
  }

  // Covers those of the last step.
  [[nodiscard]] TS_DEVICE mask::Cuts cuts() const {
    return {run_.flags.bits >> TileRun::kCutsShift};
  }

  // By one loader, after each step.
  TS_DEVICE void report_progress(hw::Site site = {}) {
    if (!run_.flags.has(TileRun::kAwaited) || hw::count_bits(run_.live) > TileRun::kStepsAhead)
      return;
    run_.flags.bits &= ~TileRun::kAwaited;
    if (kReaders == Readers::kThread || hw::elect_one()) hw::arrive(queue_.nearly_loaded, site);
  }

 private:
  [[nodiscard]] TS_DEVICE int key_of(std::uint32_t tiles) const {
    const bool descends = !F::kQuantized && !F::kPaged && run_.flags.has(TileRun::kDescends);
    return run_.first_key + hw::lowest_bit(tiles) * (descends ? -F::kKeys : F::kKeys);
  }

  ForwardQueue& queue_;
  hw::RingReader<ForwardQueue::kDepth> reader_;
  TileRun run_{};
  std::uint32_t tile_ = 0;  // the last step's bit
};

}  // namespace tilesieve::attn::sm90
