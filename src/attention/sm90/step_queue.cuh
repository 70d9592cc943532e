// A block's scheduler warp turns the plan into steps, one a live tile, and every other role follows
// them. It runs a few steps ahead, so that no role waits for a ticket or for the plan.
#pragma once

#include <cstdint>

#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "hw/ring.cuh"
#include "mask/plan.hpp"

namespace tilesieve::attn::sm90 {

struct StepFlags {
  static constexpr std::uint32_t kFirst = 1;       // of its work item
  static constexpr std::uint32_t kLast = 2;        // of its work item
  static constexpr std::uint32_t kPartial = 4;     // some of its pairs are hidden
  static constexpr std::uint32_t kStop = 8;        // not a step: the work has run out
  static constexpr std::uint32_t kFirstFree = 16;  // this bit and those above are a kernel's own

  std::uint32_t bits;

  static TS_DEVICE StepFlags of(bool first, bool last, mask::TileClass kind) {
    return {(first ? kFirst : 0) | (last ? kLast : 0) |
            (kind == mask::TileClass::kWhole ? 0 : kPartial)};
  }
  [[nodiscard]] TS_DEVICE bool first() const { return (bits & kFirst) != 0; }
  [[nodiscard]] TS_DEVICE bool last() const { return (bits & kLast) != 0; }
  [[nodiscard]] TS_DEVICE bool partial() const { return (bits & kPartial) != 0; }
  [[nodiscard]] TS_DEVICE bool stop() const { return (bits & kStop) != 0; }
};

template <class Step>
struct StepQueue {
  static constexpr int kDepth = 8;
  hw::Shared<Step> steps[kDepth];
  hw::Ring<kDepth> ring;
};

// For a whole warp, whose lanes each prepared one step.
template <class Step>
class StepWriter {
 public:
  TS_DEVICE explicit StepWriter(StepQueue<Step>& queue) : queue_(queue), writer_(queue.ring) {}

  // Queues the lanes' steps from the lowest lane up, leaving out those whose tile is empty. An
  // item's first and last steps stay even so: they start its sums and store them.
  TS_DEVICE void push(const Step& step, mask::TileClass kind, hw::Site site = {}) {
    const bool live = kind != mask::TileClass::kEmpty || step.flags.first() || step.flags.last();
    for (std::uint32_t lanes = hw::ballot(live); lanes != 0; lanes &= lanes - 1) {
      const int stage = writer_.acquire(site);
      if (hw::lane_index() == hw::lowest_bit(lanes)) {
        hw::store_shared(hw::address_of(queue_.steps[stage]), step, site);
      }
      writer_.publish_as_warp(site);
    }
  }

  TS_DEVICE void stop(hw::Site site = {}) {
    Step step{};
    step.flags = {StepFlags::kStop};
    push(step, hw::lane_index() == 0 ? mask::TileClass::kWhole : mask::TileClass::kEmpty, site);
  }

 private:
  StepQueue<Step>& queue_;
  hw::RingWriter<StepQueue<Step>::kDepth> writer_;
};

template <class Step>
class StepReader {
 public:
  TS_DEVICE explicit StepReader(StepQueue<Step>& queue) : queue_(queue), reader_(queue.ring) {}

  // For a role of one thread.
  TS_DEVICE Step pop(hw::Site site = {}) {
    const Step step = read(site);
    reader_.release(site);
    return step;
  }

  TS_DEVICE Step pop_as_warp(hw::Site site = {}) {
    Step step = read(site);
    step.flags.bits = hw::uniform(step.flags.bits);
    reader_.release_as_warp(site);
    return step;
  }

  // Until the next step is queued.
  TS_DEVICE void await(hw::Site site = {}) { reader_.wait_filled(site); }

 private:
  TS_DEVICE Step read(hw::Site site) {
    hw::stamp(hw::Stage::kWaitForStep);
    return hw::load_shared<Step>(hw::address_of(queue_.steps[reader_.wait_filled(site)]), site);
  }

  StepQueue<Step>& queue_;
  hw::RingReader<StepQueue<Step>::kDepth> reader_;
};

// The next number from a counter that all blocks share, for the whole warp.
TS_DEVICE int claim_ticket(int* counter) {
  return hw::shuffle(hw::lane_index() == 0 ? hw::atomic_add(counter, 1) : 0, 0);
}

}  // namespace tilesieve::attn::sm90
