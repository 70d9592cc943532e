// Barriers that whole warps join, and fences. mbarriers have a file of their own.
#include "hw/sim/seam/barrier.hpp"

#include <span>

#include "hw/sim/machine.hpp"

namespace tilesieve::hw {
namespace {

using namespace sim;

std::span<Thread> lanes_of(Thread& thread) { return {thread.warp->lanes, kWarpSize}; }

Clock release_warp(Thread& thread) {
  Clock clock;
  for (Thread& lane : lanes_of(thread)) lane.view.release_into(clock);
  return clock;
}

void arrive_as_one(Thread& thread, int id, int threads, Site site) {
  NamedBarrier& barrier = thread.block->named_barriers[id];
  Phases& phases = barrier.phases;
  if (barrier.arrived > 0 && barrier.expected != threads) {
    fail(Hazard::kMisuse, thread, site,
         text("counts ", threads, " threads on barrier ", id, ", but ",
              phases.record(phases.ended).arrivals.back().site, " counts ", barrier.expected));
  }
  const Moment now = thread.warp->lanes[0].view.now;
  const View warp{now, release_warp(thread)};
  for (const Phases::Arrival& arrival : phases.record(phases.ended).arrivals) {
    if (arrival.moment.agent != now.agent) continue;
    fail(Hazard::kPhase, thread, site,
         text("arrives on barrier ", id, " again before the others have come; it last did at ",
              arrival.site));
  }
  if (!phases.known_to_have_ended(phases.ended, warp)) {
    suspect(Hazard::kPhase, thread, site,
            text("arrives on barrier ", id, ", but could be counted in its previous use, with ",
                 phases.record(phases.ended - 1).arrivals.back().site));
  }
  phases.record(phases.ended).arrivals.push_back({now, site});
  phases.gathering.join(warp.known);
  thread.machine->reporter().note(
      {Signal::Kind::kNamedBarrier, id, phases.ended, site, now, warp.known});
  barrier.expected = threads;
  barrier.arrived += kWarpSize;
}

// The warp's last lane does the work, while the others still sleep in their meeting.
void join_barrier(Thread& thread, int id, int threads, bool waits, const char* call, Site site) {
  meet_warp(thread, call, site, [&] {
    NamedBarrier& barrier = thread.block->named_barriers[id];
    arrive_as_one(thread, id, threads, site);
    if (waits) barrier.warps.push_back(thread.warp);
    if (barrier.arrived < threads) {
      if (!waits) return;
      const Sleep why{.call = call, .site = site, .named = &barrier, .value = id};
      for (Thread& lane : lanes_of(thread)) lane.sleep = why;
      thread.machine->sleep(thread, barrier.phases.waiting, why);
      return;
    }
    barrier.arrived = 0;
    barrier.phases.end();
    for (Warp* warp : barrier.warps) {
      for (Thread& lane : lanes_of(*warp->lanes)) lane.view.known = barrier.phases.released;
    }
    barrier.warps.clear();
  });
}

void check_named(const Thread& thread, int id, int threads, Site site) {
  if (id < 1 || id >= Block::kNamedBarriers || threads < kWarpSize || threads % kWarpSize != 0) {
    fail(Hazard::kMisuse, thread, site,
         text("names barrier ", id, " with ", threads,
              " threads; barriers are 1 to 15, and are joined by whole warps"));
  }
}

void fence(Space space, Damage damage, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, damage, site)) return;
  View& view = thread.view;
  if (thread.copies) {
    // For each group of cp.async that has been awaited, the first fence that came after it.
    const Agent copies = thread.copies->agent;
    thread.machine->fences(copies, space).resize(view.known.at(copies), view.now.epoch);
  }
  thread.machine->fences(view.now.agent, space).push_back(view.now.epoch++);
  view.fenced[static_cast<int>(space)] = view.known;
}

}  // namespace

void sync_warp(Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipSyncWarp, site)) return;
  meet_warp(thread, "sync_warp", site, [&] {
    const Clock clock = release_warp(thread);
    for (Thread& lane : lanes_of(thread)) lane.view.known = clock;
  });
}

void sync_block(Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipSyncBlock, site)) return;
  join_barrier(thread, 0, thread.machine->grid().threads, true, "sync_block", site);
}

void named_barrier_sync(int id, int threads, Site site) {
  Thread& thread = this_thread();
  check_named(thread, id, threads, site);
  const bool waits = !suffers(thread, Damage::kArriveWithoutWaiting, site);
  join_barrier(thread, id, threads, waits, "named_barrier_sync", site);
}

void named_barrier_arrive(int id, int threads, Site site) {
  Thread& thread = this_thread();
  check_named(thread, id, threads, site);
  if (suffers(thread, Damage::kSkipNamedArrive, site)) return;
  join_barrier(thread, id, threads, false, "named_barrier_arrive", site);
}

void fence_barrier_init(Site site) { fence(Space::kBarriers, Damage::kSkipInitFence, site); }
void fence_async_shared(Site site) { fence(Space::kShared, Damage::kSkipProxyFence, site); }
void fence_async_global(Site site) { fence(Space::kGlobal, Damage::kSkipProxyFence, site); }

}  // namespace tilesieve::hw
