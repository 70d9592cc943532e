#include "hw/sim/machine.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace tilesieve::hw::sim {
namespace {

thread_local Thread* running = nullptr;

// After this much spinning without progress, in all and by each thread, the loops count as endless.
constexpr std::int64_t kIdleReads = 1 << 18;
constexpr std::int64_t kIdleRounds = 64;

// Shared memory goes to the next block at once, so nothing may still be using it.
void check_nothing_in_flight(const Thread& thread) {
  const Warp& warp = *thread.warp;
  if (!thread.wgmmas.empty()) {
    fail(Hazard::kUnfinished, thread, thread.wgmmas.back().site,
         "exits without committing this wgmma");
  }
  if (!thread.view.follows({warp.tensor_core, warp.warpgroup->committed})) {
    fail(Hazard::kUnfinished, thread, warp.warpgroup->meeting.site,
         "exits without waiting for this wgmma group\n  fix:    wgmma_wait<0> before the exit");
  }
  if (thread.stores && !thread.view.follows({thread.stores->read, thread.stores->last_used})) {
    fail(Hazard::kUnfinished, thread, thread.stores->last_store,
         "exits while this store may still read shared memory\n"
         "  fix:    commit_stores and wait_stores_read<0> before the exit");
  }
  if (thread.copies && !thread.copies->in_flight.empty()) {
    fail(Hazard::kUnfinished, thread, thread.copies->in_flight.back().site,
         "exits while this copy may still write shared memory\n"
         "  fix:    commit_copies and wait_copies<0> before the exit");
  }
}

Fault fault_at(Hazard hazard, const Thread& thread, Site site, const std::string& what) {
  return {hazard, text(site, ": ", thread.machine->reporter().who(thread), ' ', what)};
}

bool has_ended(const Block* block) { return block->live_threads == 0 && block->operations == 0; }

void check_outlasts_visits(const Block& block) {
  for (const auto& [visitor, visit] : block.visits) {
    const auto follows = [&](const Thread& thread) { return thread.view.follows(visit.moment); };
    if (std::ranges::any_of(block.threads, follows)) continue;
    throw Fault(
        Hazard::kUnfinished,
        text(visit.site, ": block ", visitor.first, " reaches into block ", block.index,
             ", which may already have exited\n  fix:    that block must first wait for it"));
  }
}

}  // namespace

Thread* running_thread() { return running; }

Thread& this_thread() {
  if (running == nullptr) throw Error(Error::Kind::kRuntime, "a device call outside a kernel");
  return *running;
}

void wake(WaitList& list) {
  for (Thread* thread : list) thread->warp->runnable |= 1U << thread->lane();
  list.clear();
}

void fail(Hazard hazard, const Thread& thread, Site site, const std::string& what) {
  throw fault_at(hazard, thread, site, what);
}

void suspect(Hazard hazard, const Thread& thread, Site site, const std::string& what) {
  if (thread.machine->finds_races())
    thread.machine->reporter().suspect(fault_at(hazard, thread, site, what));
}

Machine::Machine(const Grid& grid, Session& session)
    : grid_(grid),
      session_(session),
      schedule_(session.options().seed),
      reporter_(grid),
      unreleased_(grid.blocks) {}

void Machine::run(void (*on_resume)(const Thread&)) {
  on_resume_ = on_resume;
  session_.forget_accesses();
  std::optional<Fault> first;
  try {
    run_until_stuck();
    if (failure_) std::rethrow_exception(failure_);
    if (!blocks_.empty()) first = reporter_.deadlock(blocks_, grid_.blocks - next_block_);
  } catch (const Fault& fault) {
    first = fault;
  }
  if (const std::optional<Fault> fault = reporter_.verdict(first)) {
    throw Fault(fault->hazard(), text(name_of(fault->hazard()), " in kernel ", grid_.name, ": ",
                                      fault->what(), "\n  seed:   ", session_.options().seed));
  }
}

// After a race the others run on without the offender, until one of them gives the signal that it
// should have waited for.
void Machine::run_until_stuck() {
  admit_blocks();
  while (!failure_ || reporter_.wants_more()) {
    ++turn_;
    while (!operations_.empty() && operations_.begin()->first <= turn_) finish_operation();
    retire_blocks();
    warp_in_turn_ = next_warp();
    if (warp_in_turn_ != nullptr) {
      lanes_in_turn_ = warp_in_turn_->runnable;
      warp_in_turn_->rank = schedule_.rank_after_turn(warp_in_turn_->rank);
      pass_turn(host_);
    } else if (!operations_.empty()) {
      finish_operation();
    } else if (!paused_.empty() && !failure_ &&
               (idle_reads_ < kIdleReads || idle_rounds_ < kIdleRounds)) {
      ++idle_rounds_;
      wake(paused_);
    } else {
      return;
    }
  }
}

void Machine::admit_blocks() {
  std::shared_ptr<Cluster> cluster;
  while (next_block_ < grid_.blocks) {
    if (next_block_ % grid_.options.cluster_blocks == 0) {
      if (std::ssize(blocks_) >= session_.options().resident_blocks) return;
      cluster = std::make_shared<Cluster>();
    }
    Block& block = *blocks_.emplace_back(std::make_unique<Block>(*this, grid_, next_block_++));
    block.cluster = cluster;
    cluster->blocks.push_back(&block);
    for (Warp& warp : block.warps) warp.rank = schedule_.first_rank();
    for (Thread& thread : block.threads) thread.fiber.start(thread_main);
  }
}

void Machine::retire_blocks() {
  if (failure_) return;
  const auto retired = std::erase_if(blocks_, [&](const std::unique_ptr<Block>& block) {
    std::vector<Block*>& unfinished = block->cluster->blocks;
    if (!std::ranges::all_of(unfinished, has_ended)) return false;
    unfinished.clear();  // its other blocks go in this same pass
    check_outlasts_visits(*block);
    for (const auto& [address, barrier] : block->mbarriers) {
      if (barrier.unawaited_copy_phase < 0) continue;
      throw Fault(
          Hazard::kUnfinished,
          text(barrier.last_copy, ": block ", block->index,
               " exits while this load may still write its shared memory\n  fix:    wait for ",
               reporter_.phase_name({address, barrier.unawaited_copy_phase})));
    }
    for (Warp& warp : block->warps) flush_banks(warp);
    unreleased_[block->index] = !block->has_released && grid_.options.cluster_blocks == 1;
    return true;
  });
  if (retired > 0) admit_blocks();
}

Warp* Machine::next_warp() {
  Warp* next = nullptr;
  for (const auto& block : blocks_) {
    for (Warp& warp : block->warps) {
      if (warp.runnable != 0 && (next == nullptr || warp.rank < next->rank)) next = &warp;
    }
  }
  return next;
}

void Machine::start(Block& block, std::function<void()> finish) {
  ++block.operations;
  operations_.emplace(turn_ + schedule_.draw_delay(), Operation{&block, std::move(finish)});
}

void Machine::finish_operation() {
  const Operation operation = std::move(operations_.extract(operations_.begin()).mapped());
  --operation.block->operations;
  try {
    operation.finish();
  } catch (const Fault&) {
    record_failure();
  }
}

// A turn runs each lane that could run when it began, then goes back to the host.
void Machine::pass_turn(Fiber& from) {
  if (lanes_in_turn_ == 0) {
    running = nullptr;
    from.switch_to(host_);
    return;
  }
  Thread& next = warp_in_turn_->lanes[std::countr_zero(lanes_in_turn_)];
  lanes_in_turn_ &= lanes_in_turn_ - 1;
  running = &next;
  if (on_resume_ != nullptr) on_resume_(next);
  from.switch_to(next.fiber);
}

void Machine::sleep(Thread& thread, WaitList& list, const Sleep& why) {
  thread.sleep = why;
  thread.warp->runnable &= ~(1U << thread.lane());
  list.push_back(&thread);
  pass_turn(thread.fiber);
}

void Machine::yield(Thread& thread) { pass_turn(thread.fiber); }

void Machine::pause(Thread& thread, int cost, Site site) {
  idle_reads_ += cost;
  sleep(thread, paused_, {"a spin loop", site});
}

const Flag* Machine::find_flag(const void* address) const {
  const auto found = flags_.find(address);
  return found == flags_.end() ? nullptr : &found->second;
}

void Machine::flush_banks(Warp& warp) {
  if (session_.options().count_banks) warp.banks.flush(grid_.name, session_.banks());
}

void Machine::thread_main() {
  Thread& thread = *running;
  thread.machine->run_thread(thread);
  thread.machine->stop(thread);
}

void Machine::stop(Thread& thread) {
  thread.warp->runnable &= ~(1U << thread.lane());
  pass_turn(thread.fiber);
}

void Machine::run_thread(Thread& thread) {
  try {
    grid_.run(grid_.params, thread.block->shared());
    check_nothing_in_flight(thread);
    thread.exited = true;
    --thread.block->live_threads;
    note_progress();
  } catch (...) {
    record_failure();
  }
}

void Machine::record_failure() {
  if (!failure_) failure_ = std::current_exception();
  reporter_.close();
}

}  // namespace tilesieve::hw::sim
