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
#include "hw/sim/shared_variable.hpp"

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
    std::byte* to;  // null if the bytes are already there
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

// CUDA orders memory between a fence before a relaxed store and a fence after a load that sees it.
struct FencedClocks {
  Clock to_block;  // what the thread's last fence lets it publish
  Clock to_device;
  Clock from_block;  // what it has seen published, and its next fence will acquire
  Clock from_device;
};

// What only instrumented code needs.
struct PlainState {
  int call_depth = 0;
  const void* last_address = nullptr;
  int repeats = 0;           // of an access to `last_address` that changed nothing
  bool just_fenced = false;  // it has written nothing since a __threadfence
  std::unique_ptr<FencedClocks> fenced;

  FencedClocks& clocks() {
    if (!fenced) fenced = std::make_unique<FencedClocks>();
    return *fenced;
  }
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
  PlainState plain;

  [[nodiscard]] int lane() const { return index % kWarpSize; }
};

struct Warpgroup {
  Meeting<kWarpgroupSize> meeting;
  int registers = 0;
  int committed = 0;  // wgmma groups
  int finished = 0;
  WaitList waiting;
};

// One lane at a CUDA call that names its partners in a mask.
struct MaskedCall {
  const char* name;
  std::uint32_t mask;
  std::uint64_t* words;  // its own on arrival, and then all its partners'
  WaitList waiting;
};

// __syncthreads, which counts the threads that have not exited.
struct BlockBarrier {
  std::vector<Thread*> arrived;
  Site site{nullptr, 0};
  int votes = 0;
  int last_votes = 0;
  int last_voters = 0;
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
  std::uint32_t live = ~0U;
  std::array<MaskedCall*, kWarpSize> masked_calls{};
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
  bool has_released = false;  // anything to another cluster
  BlockBarrier barrier;
  std::map<const SharedVariable*, SharedVariable::Instance> variables;
  std::map<const void*, Clock> signals;  // what atomics have published within the block
  // The last time that each thread of another block reached in, which the block must outlast.
  std::map<std::pair<int, int>, Phases::Arrival> visits;
};

}  // namespace tilesieve::hw::sim
