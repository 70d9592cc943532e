// A block's scheduler warp turns the plan into steps, one a live tile, and every other role follows
// them. It runs ahead, so that no role waits for a ticket or for the plan.
#pragma once

#include <cstdint>

#include "attention/common/work.cuh"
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

  static TS_DEVICE StepFlags of(bool first, bool last, bool partial) {
    return {(first ? kFirst : 0) | (last ? kLast : 0) | (partial ? kPartial : 0)};
  }
  [[nodiscard]] TS_DEVICE bool first() const { return (bits & kFirst) != 0; }
  [[nodiscard]] TS_DEVICE bool last() const { return (bits & kLast) != 0; }
  [[nodiscard]] TS_DEVICE bool partial() const { return (bits & kPartial) != 0; }
  [[nodiscard]] TS_DEVICE bool stop() const { return (bits & kStop) != 0; }
};

template <class Entry, int kEntries>
struct Queue {
  static constexpr int kDepth = kEntries;
  hw::Shared<Entry> entries[kDepth];
  hw::Ring<kDepth> ring;
};

// For a whole warp.
template <class Entry, int kDepth>
class QueueWriter {
 public:
  TS_DEVICE explicit QueueWriter(Queue<Entry, kDepth>& queue)
      : queue_(queue), writer_(queue.ring) {}

  // Queues the entries of the lanes that want it, from the lowest lane up.
  TS_DEVICE void push(const Entry& entry, bool wanted, hw::Site site = {}) {
    for (std::uint32_t lanes = hw::ballot(wanted); lanes != 0; lanes &= lanes - 1) {
      hw::stamp(hw::Stage::kWaitForReaders);
      const int stage = writer_.acquire(site);
      hw::stamp(hw::Stage::kSchedule);
      if (hw::lane_index() == hw::lowest_bit(lanes)) {
        hw::store_shared(hw::address_of(queue_.entries[stage]), entry, site);
      }
      writer_.publish_as_warp(site);
    }
  }

 private:
  Queue<Entry, kDepth>& queue_;
  hw::RingWriter<kDepth> writer_;
};

// Who reads together: a role of one thread, or each warp of a role.
enum class Readers : std::uint8_t { kThread, kWarp };

template <Readers kReaders, class Entry, int kDepth>
TS_DEVICE Entry pop(const Queue<Entry, kDepth>& queue, hw::RingReader<kDepth>& reader,
                    hw::Site site = {}) {
  hw::stamp(hw::Stage::kWaitForStep);
  const auto entry =
      hw::load_shared<Entry>(hw::address_of(queue.entries[reader.wait_filled(site)]), site);
  if constexpr (kReaders == Readers::kWarp) {
    reader.release_as_warp(site);
  } else {
    reader.release(site);
  }
  return entry;
}

}  // namespace tilesieve::attn::sm90
