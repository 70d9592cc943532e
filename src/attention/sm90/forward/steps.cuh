// The forward kernel's work. An item is one block of rows of one head, and a step is one of its key
// tiles. Steps are queued 32 tiles at a time, so that most cost a reader a few register operations.
#pragma once

#include <cstdint>

#include "attention/sm90/step_queue.cuh"

namespace tilesieve::attn::sm90 {

struct RowWork {
  int batch;
  int head;
  int first_row;
  int row_count;  // of the tile, packed heads included
  int out_batch;
  int mask_slice;
  int kv_head;
};

struct alignas(16) TileRun {
  StepFlags flags;        // whether it is its item's first run, or the last
  std::uint32_t live;     // a bit for each tile that is a step; never 0
  std::uint32_t partial;  // likewise
  int first_tile;
  RowWork work;
};

// A deeper queue would let a block claim items long before it can start them.
using RunQueue = Queue<TileRun, 2>;

struct ForwardStep : RowWork {
  StepFlags flags;
  int key_tile;
};

template <Readers kReaders>
class ForwardSteps {
 public:
  TS_DEVICE explicit ForwardSteps(RunQueue& queue) : queue_(queue), reader_(queue.ring) {}

  TS_DEVICE ForwardStep next(hw::Site site = {}) {
    if (run_.live == 0) run_ = pop<kReaders>(queue_, reader_, site);
    const std::uint32_t tile = run_.live & -run_.live;
    run_.live ^= tile;
    const std::uint32_t kept = run_.live == 0 ? ~0U : ~StepFlags::kLast;
    const StepFlags flags{(run_.flags.bits & kept) |
                          ((run_.partial & tile) != 0 ? StepFlags::kPartial : 0)};
    run_.flags.bits &= ~StepFlags::kFirst;
    return {run_.work, flags, run_.first_tile + hw::lowest_bit(tile)};
  }

 private:
  RunQueue& queue_;
  hw::RingReader<RunQueue::kDepth> reader_;
  TileRun run_{};
};

}  // namespace tilesieve::attn::sm90
