#include "hw/sim/mbarrier.hpp"

#include "hw/sim/accessor.hpp"
#include "hw/sim/seam/barrier.hpp"
#include "hw/sim/seam/cluster.hpp"
#include "hw/sim/seam/memory.hpp"

namespace tilesieve::hw {
namespace sim {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;  // of arrivals, and of bytes
constexpr int kByteStep = 16;

// Once this phase ends, a wait for the one before it blocks. One lane speaks for its warp.
void check_no_waiter_is_lapped(MBarrier& barrier) {
  std::uint32_t safe_warps = 0;
  const auto warp_bit = [](const Thread& thread) { return 1U << thread.index / kWarpSize; };
  for (const auto& [thread, epoch, site] : barrier.waiters) {
    if (barrier.phases.gathering.at(thread->view.now.agent) >= epoch)
      safe_warps |= warp_bit(*thread);
  }
  for (const auto& [thread, epoch, site] : barrier.waiters) {
    if ((safe_warps & warp_bit(*thread)) != 0) continue;
    suspect(
        Hazard::kPhase, *thread, site,
        text("could miss ",
             thread->machine->reporter().phase_name({barrier.address, barrier.phases.ended - 1}),
             ", since nothing keeps the next phase from ending first"));
    break;
  }
  barrier.waiters.clear();
}

void end_phase_if_complete(Machine& machine, MBarrier& barrier) {
  if (barrier.missing_arrivals > 0) return;
  if (barrier.issued_bytes > barrier.expected_bytes) {
    throw machine.reporter().wrong_byte_count(barrier, barrier.phases.agent.block);
  }
  if (barrier.landed_bytes < barrier.expected_bytes) return;
  check_no_waiter_is_lapped(barrier);
  barrier.missing_arrivals = barrier.arrivals;
  barrier.expected_bytes = barrier.issued_bytes = barrier.landed_bytes = 0;
  barrier.phases.end();
}

void arrive_on(Thread& thread, MBarrier& barrier, Site site, int bytes = 0) {
  Machine& machine = *thread.machine;
  Phases& phases = barrier.phases;
  const bool is_extra = barrier.missing_arrivals == 0;
  if (is_extra || !phases.known_to_have_ended(phases.ended, thread.view)) {
    const int earlier = is_extra ? phases.ended : phases.ended - 1;
    suspect(
        Hazard::kPhase, thread, site,
        text("arrives before it can know that ",
             machine.reporter().phase_name({barrier.address, earlier}),
             " has ended, whose last arrival is at ", phases.record(earlier).arrivals.back().site));
  }
  while (barrier.missing_arrivals == 0) {
    machine.sleep(thread, phases.waiting, {.call = "arrive", .site = site, .mbarrier = &barrier});
  }
  barrier.expected_bytes += bytes;
  phases.record(phases.ended).arrivals.push_back({thread.view.now, site});
  machine.reporter().note({Signal::Kind::kMBarrier, barrier.address, phases.ended, site,
                           thread.view.now, thread.view.known});
  thread.view.release_into(phases.gathering);
  --barrier.missing_arrivals;
  end_phase_if_complete(machine, barrier);
}

}  // namespace

MBarrier& find_barrier(Thread& thread, Block& block, Barrier& barrier, Site site) {
  const auto address = static_cast<int>(address_of(barrier).offset);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) {
    fail(Hazard::kUnwritten, thread, site,
         text("uses the barrier at shared byte ", address, " before init_barrier"));
  }
  if (thread.machine->finds_races() && !thread.view.follows(found->second.initialised)) {
    fail(Hazard::kRace, thread, site,
         text("uses a barrier that may not yet have been set up at ",
              thread.machine->reporter().barrier_name(address).initialised,
              "\n  fix:    sync_block between the two"));
  }
  return found->second;
}

void count_issued_bytes(Thread& thread, MBarrier& barrier, int bytes, Site site) {
  Machine& machine = *thread.machine;
  if (machine.finds_races() &&
      !fenced_since(machine, barrier.initialised, thread.view, Space::kBarriers) &&
      !fenced_since(machine, barrier.initialised, thread.view, Space::kShared)) {
    fail(Hazard::kMissingFence, thread, site,
         text("gives TMA a barrier that was set up without a fence at ",
              machine.reporter().barrier_name(barrier.address).initialised,
              "\n  fix:    fence_barrier_init after it"));
  }
  barrier.issued_bytes += bytes;
  barrier.last_copy = site;
  barrier.unawaited_copy_phase = barrier.phases.ended;
  barrier.phases.record(barrier.phases.ended).had_copies = true;
}

void count_landed_bytes(Machine& machine, MBarrier& barrier, int bytes) {
  barrier.landed_bytes += bytes;
  end_phase_if_complete(machine, barrier);
}

}  // namespace sim

using namespace sim;

void init_barrier(Barrier& barrier, int arrivals, Site site) {
  Thread& thread = this_thread();
  if (arrivals < 1 || arrivals > kMaxCount) {
    fail(Hazard::kMisuse, thread, site,
         text("sets up a barrier for ", arrivals, " arrivals; it takes 1 to ", kMaxCount));
  }
  const auto address = static_cast<int>(address_of(barrier).offset);
  Accessor(thread, Effect::kWrite, site).shared(address, sizeof(Barrier), alignof(Barrier));
  thread.block->mbarriers[address] = {.phases = {.agent = thread.block->new_agent()},
                                      .address = address,
                                      .initialised = thread.view.now,
                                      .arrivals = arrivals,
                                      .missing_arrivals = arrivals};
  thread.machine->reporter().barrier_name(address).initialised = site;
}

void name_barrier(Barrier& barrier, const char* name, int stage, int stages) {
  auto& entry =
      this_thread().machine->reporter().barrier_name(static_cast<int>(address_of(barrier).offset));
  entry = {entry.initialised, name, stage, stages};
}

void arrive(Barrier& barrier, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipArrive, site)) return;
  arrive_on(thread, find_barrier(thread, *thread.block, barrier, site), site);
}

void arrive_at(int rank, Barrier& barrier, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipArrive, site)) return;
  arrive_on(thread, find_barrier(thread, block_at(thread, rank, site), barrier, site), site);
}

void arrive_expecting(Barrier& barrier, int bytes, Site site) {
  Thread& thread = this_thread();
  if (bytes < 0 || bytes > kMaxCount) {
    fail(Hazard::kByteCount, thread, site,
         text("expects ", bytes, " bytes; a barrier counts 0 to ", kMaxCount));
  }
  if (bytes > 0 && suffers(thread, Damage::kExpectFewerBytes, site)) bytes -= kByteStep;
  if (suffers(thread, Damage::kExpectMoreBytes, site)) bytes += kByteStep;
  MBarrier& state = find_barrier(thread, *thread.block, barrier, site);
  state.last_expect = site;
  arrive_on(thread, state, site, bytes);
}

void wait(Barrier& barrier, int parity, Site site) {
  Thread& thread = this_thread();
  if (parity != 0 && parity != 1) {
    fail(Hazard::kPhase, thread, site, text("waits for parity ", parity, "; it is 0 or 1"));
  }
  if (suffers(thread, Damage::kFlipParity, site)) parity ^= 1;
  if (suffers(thread, Damage::kSkipWait, site)) return;
  MBarrier& state = find_barrier(thread, *thread.block, barrier, site);
  Phases& phases = state.phases;
  while (phases.ended % 2 == parity) {
    thread.machine->sleep(thread, phases.waiting,
                          {.call = "wait", .site = site, .mbarrier = &state});
  }
  const BarrierPhase passed{state.address, phases.ended - 1};
  if (!phases.known_to_have_ended(passed.phase, thread.view)) {
    suspect(Hazard::kPhase, thread, site,
            text("waits for ", thread.machine->reporter().phase_name(passed),
                 ", but would also pass two phases earlier, which has the same parity"
                 "\n  fix:    wait for the phase in between as well"));
  }
  if (!thread.view.follows({phases.agent, phases.ended})) thread.view.known.join(phases.released);
  if (state.unawaited_copy_phase <= passed.phase) state.unawaited_copy_phase = -1;
  state.waiters.push_back({&thread, thread.view.now.epoch, site});
  thread.last_wait = passed;
}

}  // namespace tilesieve::hw
