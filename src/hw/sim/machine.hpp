// Runs one launch: the warps of the resident blocks take turns, and asynchronous work finishes
// between turns.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hw/sim/block.hpp"
#include "hw/sim/fault.hpp"
#include "hw/sim/report.hpp"
#include "hw/sim/schedule.hpp"
#include "hw/sim/session.hpp"

namespace tilesieve::hw::sim {

// A word of global memory that blocks signal each other with.
struct Flag {
  Clock released;
  WaitList waiting;
};

class Machine {
 public:
  Machine(const Grid& grid, Session& session);

  // Throws a Fault if the kernel is wrong. `on_resume` is called whenever a thread gets its turn.
  void run(void (*on_resume)(const Thread&) = nullptr);

  [[nodiscard]] const Grid& grid() const { return grid_; }
  [[nodiscard]] Session& session() const { return session_; }
  [[nodiscard]] bool finds_races() const { return session_.options().find_races; }
  Reporter& reporter() { return reporter_; }
  Flag& flag(const void* address) { return flags_[address]; }
  [[nodiscard]] const Flag* find_flag(const void* address) const;

  [[nodiscard]] bool ended_without_release(int block) const { return unreleased_[block]; }

  // The epochs that a thread's proxy fences closed, in order.
  std::vector<Epoch>& fences(Agent thread, Space space) {
    return fences_[{thread.block, thread.index, space}];
  }

  // Starts an asynchronous operation of `block`, which ends by calling `finish`.
  void start(Block& block, std::function<void()> finish);

  // Both suspend the calling thread: until someone wakes the list, or until its warp's next turn.
  void sleep(Thread& thread, WaitList& list, const Sleep& why);
  void yield(Thread& thread);

  // For a thread that reads one address over and over. It sleeps until nothing else can run, and
  // for good if that has long brought no progress. `cost` is the reads since its last pause.
  void pause(Thread& thread, int cost, Site site);
  void note_progress() { idle_reads_ = idle_rounds_ = 0; }

  // Calls `check`, which may fail, from code that an exception cannot pass through. If it does
  // fail, the thread never runs again.
  template <class Check>
  void without_unwinding(Thread& thread, Check check) noexcept {
    try {
      check();
      return;
    } catch (...) {
      record_failure();
    }
    stop(thread);
  }

  void flush_banks(Warp& warp);

 private:
  struct Operation {
    Block* block;
    std::function<void()> finish;
  };

  static void thread_main();
  void run_thread(Thread& thread);
  void record_failure();
  void stop(Thread& thread);
  void admit_blocks();
  void retire_blocks();
  Warp* next_warp();
  void finish_operation();
  void pass_turn(Fiber& from);
  void run_until_stuck();

  const Grid& grid_;
  Session& session_;
  Schedule schedule_;
  Reporter reporter_;
  Fiber host_;
  std::vector<std::unique_ptr<Block>> blocks_;
  int next_block_ = 0;
  std::int64_t turn_ = 0;
  Warp* warp_in_turn_ = nullptr;
  std::uint32_t lanes_in_turn_ = 0;
  std::multimap<std::int64_t, Operation> operations_;  // by the turn in which they are due
  std::map<const void*, Flag> flags_;
  std::map<std::tuple<int, int, Space>, std::vector<Epoch>> fences_;
  std::exception_ptr failure_;
  std::vector<bool> unreleased_;
  WaitList paused_;
  std::int64_t idle_reads_ = 0;
  std::int64_t idle_rounds_ = 0;
  void (*on_resume_)(const Thread&) = nullptr;
};

// What every launch goes through. The library for users' kernels puts its own in place.
using LaunchRunner = void (*)(const Grid& grid, Session& session);
extern LaunchRunner run_launch;

// Null outside a kernel.
Thread* running_thread();

// Throws outside a kernel.
Thread& this_thread();

void wake(WaitList& list);

// The block with this rank in the thread's cluster, which the thread is about to touch.
Block& block_at(Thread& thread, int rank, Site site);

// What wait_for_previous_kernel teaches a thread.
inline constexpr Moment kPreviousKernelEnded{{-2, 0}, 1};

inline bool suffers(Thread& thread, Damage damage, Site site) {
  return thread.machine->session().suffers(damage, site);
}

// Ends the launch with a report of what `thread` did at `site`.
[[noreturn]] void fail(Hazard hazard, const Thread& thread, Site site, const std::string& what);

// The same for a fault that the thread can run past, in case a race then shows its cause.
void suspect(Hazard hazard, const Thread& thread, Site site, const std::string& what);

// Waits for all the meeting's threads. The last to come calls execute(everyone's operands).
template <int kThreads, class Operands, class Execute>
void meet(Thread& thread, Meeting<kThreads>& meeting, const char* call, Site site,
          Operands& operands, Execute execute) {
  if (meeting.waiting.empty()) {
    meeting.call = call;
    meeting.site = site;
  } else if (meeting.call != call && std::string_view(meeting.call) != call) {
    fail(Hazard::kMisuse, thread, site,
         text("calls ", call, " while threads that must join it are in ", meeting.call, " at ",
              meeting.site));
  }
  meeting.operands[thread.index % kThreads] = &operands;
  if (std::ssize(meeting.waiting) + 1 < kThreads) {
    thread.machine->sleep(thread, meeting.waiting, {call, site});
    return;
  }
  execute(
      [&](int member) -> Operands& { return *static_cast<Operands*>(meeting.operands[member]); });
  thread.machine->flush_banks(*thread.warp);
  wake(meeting.waiting);
}

template <class Execute>
void meet_warp(Thread& thread, const char* call, Site site, Execute execute) {
  int nothing = 0;
  meet(thread, thread.warp->meeting, call, site, nothing, [&](auto /*operands*/) { execute(); });
}

}  // namespace tilesieve::hw::sim
