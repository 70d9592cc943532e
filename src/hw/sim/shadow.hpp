// The recent accesses to each byte of a memory, kept so that a new one can be ordered against them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <string>
#include <vector>

#include "hw/sim/clock.hpp"
#include "hw/types.hpp"

namespace tilesieve::hw::sim {

// Who moves the bytes: a thread, its cp.async, or one of the units of the asynchronous proxy.
enum class Path : std::uint8_t { kThread, kAsyncCopy, kWgmma, kTmaLoad, kTmaStore };
enum class Effect : std::uint8_t { kRead, kWrite, kAtomic };

// A phase of the mbarrier at a shared address.
struct BarrierPhase {
  int barrier = -1;
  int phase = 0;
};

// Some of a block's threads, and perhaps others in the same warps and lanes.
struct ThreadSet {
  std::uint32_t warps = 0;
  std::uint32_t lanes = 0;

  void add(int thread) {
    warps |= 1U << thread / kWarpSize;
    lanes |= 1U << thread % kWarpSize;
  }
  [[nodiscard]] bool has(int thread) const {
    return (warps >> thread / kWarpSize & lanes >> thread % kWarpSize & 1) != 0;
  }
};

struct Access {
  Site site;
  Moment finished;       // whoever follows this follows the access
  BarrierPhase context;  // a TMA load's own phase; otherwise the last that the thread waited for
  std::int16_t thread = 0;
  Path path = Path::kThread;
  Effect effect = Effect::kRead;
  std::uint8_t agents = 1;   // four consecutive ones, for what all the warps of a wgmma read
  bool overran : 1 = false;  // a write that replaced what nothing had read
  bool relaxed : 1 = false;  // a volatile load or store of a flag
  std::uint16_t bytes = 0;   // a bit for each byte of the cell
  int block = 0;             // the thread's
  ThreadSet done_with_old{~0U, ~0U};  // where one cp.async replaces another: who had read that

  // Two such accesses never race.
  [[nodiscard]] bool is_strong() const { return relaxed || effect == Effect::kAtomic; }
};

using Accesses = std::pmr::vector<Access>;

class Shadow {
 public:
  static constexpr int kCellBytes = 16;

  struct Cell {
    Accesses writes;  // atomics too
    Accesses reads;
    std::uint16_t written = 0;

    void record(const Access& access);

    // The threads that have read these bytes, if a cp.async wrote them. Otherwise all.
    [[nodiscard]] ThreadSet readers_of_copy(std::uint16_t bytes) const;
  };

  Shadow(std::string name, Space space, std::size_t bytes, bool written);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Space space() const { return space_; }

  // Calls visit(cell, offset of the cell, a bit for each of its bytes in the range).
  template <class Visit>
  void for_cells(std::size_t offset, std::size_t bytes, Visit visit) {
    const std::size_t end = offset + bytes;
    for (std::size_t start = offset / kCellBytes * kCellBytes; start < end; start += kCellBytes) {
      const std::uint32_t from = start < offset ? ~0U << (offset - start) : ~0U;
      const std::uint32_t past = end - start < kCellBytes ? ~0U << (end - start) : 0;
      visit(store_->cells[start / kCellBytes], start, static_cast<std::uint16_t>(from & ~past));
    }
  }

  void mark_written(std::size_t offset, std::size_t bytes);

  // The end of a kernel orders everything.
  void forget_accesses();

 private:
  // The cells' lists are many and short, and never give memory back, so they share an arena.
  struct Store {
    std::pmr::monotonic_buffer_resource arena;
    std::vector<Cell> cells;
  };

  std::string name_;
  Space space_;
  std::unique_ptr<Store> store_ = std::make_unique<Store>();
};

}  // namespace tilesieve::hw::sim
