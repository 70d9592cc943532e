// How the forward kernel's work reaches its roles. Steps are queued 32 tiles at a time, so that
// most cost a reader a few register operations.
#pragma once

#include <cstdint>

#include "attention/schedule/forward.cuh"
#include "attention/sm90/step_queue.cuh"

namespace tilesieve::attn::sm90 {

struct alignas(16) TileRun {
  // The scheduler takes its next ticket when the loader is kStepsAhead from this run's end.
  static constexpr std::uint32_t kAwaited = StepFlags::kFirstFree;
  static constexpr int kStepsAhead = 4;
  static constexpr int kCutsShift = 8;  // of the mask::Cuts of all its tiles

  StepFlags flags;  // whether it is its item's first run, or the last
  // These have a bit for each tile.
  std::uint32_t live;     // it is a step; never 0
  std::uint32_t partial;  // some of its pairs are hidden
  std::uint32_t masked;   // some by intervals or bitmaps
  int first_key;
};

struct ForwardQueue {
  static constexpr int kDepth = 2;
  // The math warps have three steps under way, and the scheduler one that it has not yet queued.
  static constexpr int kSlots = 8;
  static_assert(kSlots >= kDepth + 4);

  Queue<TileRun, kDepth> runs;
  ItemSlots<ItemRows, kSlots> rows;
  ItemSlots<ItemKeys, kSlots> keys;
  hw::Barrier nearly_loaded;
};

struct ForwardStep {
  static constexpr std::uint32_t kMasked = StepFlags::kFirstFree;

  StepFlags flags;
  int first_key;
};

template <Readers kReaders, int kKeys>
class ForwardSteps {
 public:
  TS_DEVICE explicit ForwardSteps(ForwardQueue& queue) : queue_(queue), reader_(queue.runs.ring) {}

  TS_DEVICE ForwardStep next(hw::Site site = {}) {
    if (run_.live == 0) [[unlikely]] {
      run_ = pop<kReaders>(queue_.runs, reader_, site);
    }
    const std::uint32_t tile = run_.live & -run_.live;
    run_.live ^= tile;
    const std::uint32_t kept =
        StepFlags::kFirst | StepFlags::kStop | (run_.live == 0 ? StepFlags::kLast : 0);
    const StepFlags flags{(run_.flags.bits & kept) |
                          ((run_.partial & tile) != 0 ? StepFlags::kPartial : 0) |
                          ((run_.masked & tile) != 0 ? ForwardStep::kMasked : 0)};
    run_.flags.bits &= ~StepFlags::kFirst;
    return {flags, run_.first_key + hw::lowest_bit(tile) * kKeys};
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
  ForwardQueue& queue_;
  hw::RingReader<ForwardQueue::kDepth> reader_;
  TileRun run_{};
};

}  // namespace tilesieve::attn::sm90
