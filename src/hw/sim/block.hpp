// The state of a resident block: its threads, warps, barriers and shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "hw/sim/banks.hpp"
#include "hw/sim/clock.hpp"
#include "hw/sim/fiber.hpp"
#include "hw/sim/seam/launch.hpp"
#include "hw/sim/seam/wgmma.hpp"
#include "hw/sim/shadow.hpp"

namespace tilesieve::hw::sim {

class Machine;
struct Block;
struct Thread;
struct Warp;

using WaitList = std::vector<Thread*>;

// Where threads gather for an instruction that they execute together.
template <int kThreads>
struct Meeting {
  const char* call = nullptr;
  Site site;
  WaitList waiting;
  std::array<void*, kThreads> operands{};
};

// What is ordered by one barrier, phase by phase.
struct Phases {
  struct Arrival {
    Moment moment;
    Site site;
  };
  struct Record {
    std::vector<Arrival> arrivals;
    bool had_copies = false;
  };

  Agent agent;  // its epoch is the number of phases that have ended
  int ended = 0;
  Clock gathering;
  Clock released;                 // by the phases that have ended
  std::array<Record, 3> records;  // of the open phase and the two before it
  WaitList waiting;

  Record& record(int phase) { return records[phase % records.size()]; }

  // Whether `view` can be sure that `count` phases have ended. It is `ended` or one fewer.
  bool known_to_have_ended(int count, const View& view);
  void end();
};

struct NamedBarrier {
  Phases phases;
  int expected = 0;
  int arrived = 0;
  std::vector<Warp*> warps;  // those that wait
};

struct MBarrier {
  struct Waiter {
    const Thread* thread;
    Epoch epoch;
    Site site;
  };

  Phases phases;
  int address = 0;
  Moment initialised;
  int arrivals = 0;
  int missing_arrivals = 0;
  int expected_bytes = 0;  // these three count the open phase
  int issued_bytes = 0;
  int landed_bytes = 0;
  Site last_expect{nullptr, 0};
  Site last_copy{nullptr, 0};
  std::vector<Waiter> waiters;    // that passed since the last phase ended
  int unawaited_copy_phase = -1;  // the last with a copy, until some thread has waited for it
};

// One thread's part of a wgmma.
struct PendingWgmma {
  void* d;  // fp32, or int32 for integral operands
  int columns;
  MatrixOperand a;
  MatrixOperand b;
  std::array<std::uint32_t, 4> fragment;
  bool accumulate;
  Site site;
};

// One thread's TMA stores. Group g, counted from 0, has epoch g + 1 on both agents.
struct StoreGroups {
  struct Group {
    int unread = 0;
    int unwritten = 0;
  };

  Agent read;
  Agent written;
  std::deque<Group> groups;  // the last is open
  Epoch last_used = 0;
  Site last_store{nullptr, 0};
  WaitList waiting;
};

// One thread's cp.async. A group's epoch is its number, counted from 1.
struct CopyGroups {
  static constexpr int kCopyBytes = 16;
  struct Copy {
    Epoch group;
    Site site;
    std::byte* to;
    std::array<std::byte, kCopyBytes> bytes;
  };

  explicit CopyGroups(Agent agent) : agent(agent) {}

  Agent agent;
  Epoch committed = 0;
  std::deque<Copy> in_flight;
};

// Why a thread sleeps, for the report of a deadlock.
struct Sleep {
  const char* call = nullptr;
  Site site{nullptr, 0};
  const MBarrier* mbarrier = nullptr;
  const NamedBarrier* named = nullptr;
  const int* flag = nullptr;
  int value = 0;  // the parity, the barrier's number, or the flag's wanted value
};

struct Thread {
  Fiber fiber;
  Machine* machine = nullptr;
  Block* block = nullptr;
  Warp* warp = nullptr;
  int index = 0;
  bool exited = false;
  Sleep sleep;
  View view;
  BarrierPhase last_wait;
  int wgmma_fences = 0;
  std::vector<PendingWgmma> wgmmas;  // since the last commit
  std::unique_ptr<StoreGroups> stores;
  std::unique_ptr<CopyGroups> copies;

  [[nodiscard]] int lane() const { return index % kWarpSize; }
};

struct Warpgroup {
  Meeting<kWarpgroupSize> meeting;
  int registers = 0;
  int committed = 0;  // wgmma groups
  int finished = 0;
  WaitList waiting;
};

struct Warp {
  Thread* lanes = nullptr;
  Warpgroup* warpgroup = nullptr;
  Agent tensor_core;  // its epochs are wgmma groups
  std::uint32_t runnable = ~0U;
  std::uint64_t rank = 0;
  Meeting<kWarpSize> meeting;
  std::vector<View> wgmma_views;  // what the first lane knew at each of its uncommitted wgmmas
  BankRecorder banks;
};

// Blocks that are admitted and retired together.
struct Cluster {
  std::vector<Block*> blocks;
  Clock gathering;  // these three are for sync_cluster
  int arrived_warps = 0;
  WaitList waiting;
};

struct Block {
  static constexpr int kNamedBarriers = 16;

  Block(Machine& machine, const Grid& grid, int index);

  Agent new_agent() { return {index, agents++}; }
  std::byte* shared() { return pages.front().bytes; }

  struct alignas(1024) Page {
    std::byte bytes[1024];
  };

  int index;
  int agents = 0;
  int live_threads;
  int operations = 0;  // asynchronous ones in flight
  int shared_bytes;
  std::vector<Page> pages;
  Shadow shadow;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, kNamedBarriers> named_barriers;
  std::map<int, MBarrier> mbarriers;
  int spare_registers = 0;  // for one thread of a warpgroup
  WaitList waiting_for_registers;
  std::shared_ptr<Cluster> cluster;
  // The last time that each thread of another block reached in, which the block must outlast.
  std::map<std::pair<int, int>, Phases::Arrival> visits;
};

}  // namespace tilesieve::hw::sim
