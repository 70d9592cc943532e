// A block's scheduler warp turns the plan into steps, one a live tile, and every other role follows
// them. It runs ahead, so that no role waits for a ticket or for the plan.
#pragma once

#include <cstdint>

#include "attention/schedule/step_flags.cuh"
#include "attention/work.cuh"
#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"
#include "hw/ring.cuh"

namespace tilesieve::attn::sm90 {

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

  // Queues one lane's entry.
  TS_DEVICE void push(const Entry& entry, int lane = 0, hw::Site site = {}) {
    hw::stamp(hw::Stage::kWaitForReaders);
    const int stage = writer_.acquire(site);
    hw::stamp(hw::Stage::kSchedule);
    if (hw::lane_index() == lane)
      hw::store_shared(hw::address_of(queue_.entries[stage]), entry, site);
    writer_.publish_as_warp(site);
  }

  // Queues the entries of the lanes that want it, from the lowest lane up.
  TS_DEVICE void push_each(const Entry& entry, bool wanted, hw::Site site = {}) {
    for (std::uint32_t lanes = hw::ballot(wanted); lanes != 0; lanes &= lanes - 1)
      push(entry, hw::lowest_bit(lanes), site);
  }

 private:
  Queue<Entry, kDepth>& queue_;
  hw::RingWriter<kDepth> writer_;
};

// What the steps of an item have in common. It needs no barriers: the scheduler writes it before it
// queues the item's first step, and the queue keeps the scheduler less than kSlots items ahead.
template <class Item, int kSlots>
class ItemSlots {
 public:
  TS_DEVICE void store(unsigned number, const Item& item, hw::Site site = {}) {
    if (hw::lane_index() == 0)
      hw::store_shared(hw::address_of(slots_[number % kSlots]), item, site);
  }
  [[nodiscard]] TS_DEVICE Item load(unsigned number, hw::Site site = {}) const {
    return hw::load_shared<Item>(hw::address_of(slots_[number % kSlots]), site);
  }

 private:
  static_assert((kSlots & (kSlots - 1)) == 0, "numbers may wrap around");
  hw::Shared<Item> slots_[kSlots];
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
