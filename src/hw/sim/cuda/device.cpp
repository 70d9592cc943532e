// CUDA's device calls. Unlike the seam's, they take any subset of a warp, and forgive exited
// threads.
#include "hw/sim/cuda/device.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>

#include "hw/sim/cuda/api.hpp"
#include "hw/sim/cuda/results.hpp"
#include "hw/sim/plain.hpp"
#include "hw/sim/seam/async_copy.hpp"
#include "hw/sim/source_line.hpp"

namespace tilesieve::hw::sim::cuda {
namespace {

constexpr const char* kSyncWarp = "__syncwarp";

template <class Call>
void device_call(Site site, Call call) noexcept {
  Thread* thread = running_thread();
  if (thread == nullptr) report_host_fault(Hazard::kMisuse, site, "the host makes a device call");
  thread->machine->without_unwinding(*thread, [&] { call(*thread, site); });
}

template <class Visit>
void for_each_lane(std::uint32_t lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// One thread may signal what another has fenced, or fence what another has seen.
void share_fenced_clocks(std::span<Thread* const> threads) {
  if (std::ranges::none_of(threads, [](Thread* one) { return one->plain.fenced != nullptr; }))
    return;
  for (const auto member :
       {&FencedClocks::to_device, &FencedClocks::from_block, &FencedClocks::from_device}) {
    Clock all;
    for (Thread* thread : threads) all.join(thread->plain.clocks().*member);
    for (Thread* thread : threads) thread->plain.clocks().*member = all;
  }
}

// Each then follows all that the others have done.
void order_among(std::span<Thread* const> threads) {
  Clock clock;
  for (const Thread* thread : threads) clock.join(thread->view.known);
  for (Thread* thread : threads) {
    clock.raise(thread->view.now);
    ++thread->view.now.epoch;
  }
  for (Thread* thread : threads) thread->view.known = clock;
  share_fenced_clocks(threads);
}

bool open_barrier_if_full(Machine& machine, Block& block, int live_threads) {
  BlockBarrier& barrier = block.barrier;
  if (barrier.arrived.empty() || std::ssize(barrier.arrived) < live_threads) return false;
  order_among(barrier.arrived);
  for (Warp& warp : block.warps) machine.flush_banks(warp);
  barrier.last_votes = std::exchange(barrier.votes, 0);
  barrier.last_voters = live_threads;
  barrier.arrived.clear();
  wake(barrier.waiting);
  return true;
}

// Lanes that make different calls never meet, and show as a deadlock.
bool finish_call_if_full(Warp& warp, int lane) {
  const MaskedCall& call = *warp.masked_calls[lane];
  const std::uint32_t lanes = call.mask & warp.live;
  for (std::uint32_t rest = lanes; rest != 0; rest &= ~std::bit_floor(rest)) {
    const MaskedCall* other = warp.masked_calls[std::bit_width(rest) - 1];
    if (other == nullptr || other->mask != call.mask || std::strcmp(other->name, call.name) != 0) {
      return false;
    }
  }
  std::array<std::uint64_t, kWarpSize> words{};
  words.fill(~std::uint64_t{0});  // what the other lanes give is undefined
  std::vector<Thread*> threads;
  for_each_lane(lanes, [&](int i) {
    words[i] = warp.masked_calls[i]->words[i];
    threads.push_back(&warp.lanes[i]);
  });
  if (std::strcmp(call.name, kSyncWarp) == 0) order_among(threads);
  if (lanes == warp.live) warp.lanes->machine->flush_banks(warp);
  for_each_lane(lanes, [&](int i) {
    MaskedCall& member = *std::exchange(warp.masked_calls[i], nullptr);
    std::ranges::copy(words, member.words);
    member.mask = lanes;
    wake(member.waiting);
  });
  return true;
}

std::uint32_t join_call(Thread& thread, MaskedCall call, Site site) {
  if ((call.mask >> thread.lane() & 1) == 0) {
    fail(Hazard::kMisuse, thread, site,
         text("calls ", call.name, " with a mask that leaves out its own lane"));
  }
  thread.warp->masked_calls[thread.lane()] = &call;
  if (!finish_call_if_full(*thread.warp, thread.lane())) {
    thread.machine->sleep(thread, call.waiting, {call.name, site});
  }
  return call.mask;
}

// The lanes that have come to the same instruction in this turn. Their mask is 0 until it is known.
std::uint32_t gather_active(Thread& thread, Site site) {
  auto& calls = thread.warp->masked_calls;
  auto place = reinterpret_cast<std::uint64_t>(site.file);
  MaskedCall mine{"__activemask", 0, &place};
  calls[thread.lane()] = &mine;
  thread.machine->yield(thread);
  if (mine.mask != 0) return mine.mask;
  std::uint32_t lanes = 0;
  for (int i = 0; i < kWarpSize; ++i) {
    if (calls[i] != nullptr && calls[i]->mask == 0 && *calls[i]->words == place) {
      lanes |= 1U << i;
    }
  }
  for_each_lane(lanes, [&](int i) { std::exchange(calls[i], nullptr)->mask = lanes; });
  return lanes;
}

void require_aligned(const Thread& thread, const void* address, std::size_t bytes, Site site) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes == 0) return;
  fail(Hazard::kMisuse, thread, site, text("uses an address that is not a multiple of ", bytes));
}

}  // namespace

void leave_kernel(Thread& thread) {
  if (thread.machine->grid().cuda_shape != nullptr && thread.copies &&
      !thread.copies->in_flight.empty()) {
    fail(Hazard::kUnfinished, thread, thread.copies->in_flight.back().site,
         "exits while this copy may still write shared memory\n"
         "  fix:    __pipeline_commit() and __pipeline_wait_prior(0) before the exit");
  }
  Warp& warp = *thread.warp;
  warp.live &= ~(1U << thread.lane());
  for_each_lane(warp.live, [&](int lane) {
    const MaskedCall* call = warp.masked_calls[lane];
    if (call != nullptr && call->mask != 0) finish_call_if_full(warp, lane);
  });
  open_barrier_if_full(*thread.machine, *thread.block, thread.block->live_threads - 1);
}

Votes sync_threads(bool vote) noexcept {
  Votes votes{};
  device_call(TS_CALLER, [&](Thread& thread, Site site) {
    BlockBarrier& barrier = thread.block->barrier;
    if (barrier.arrived.empty()) barrier.site = site;
    if (!on_one_line(site, barrier.site)) {
      fail(Hazard::kDeadlock, thread, site,
           text("waits at another __syncthreads() than ",
                thread.machine->reporter().who(*barrier.arrived.front()), ", which is at ",
                barrier.site, "\n  fix:    bring all threads to the same __syncthreads()"));
    }
    barrier.arrived.push_back(&thread);
    barrier.votes += static_cast<int>(vote);
    if (!open_barrier_if_full(*thread.machine, *thread.block, thread.block->live_threads)) {
      thread.machine->sleep(thread, barrier.waiting, {"__syncthreads", site});
    }
    votes = {barrier.last_votes, barrier.last_voters};
  });
  return votes;
}

std::uint32_t exchange(const char* name, std::uint32_t mask, std::uint64_t* words) noexcept {
  device_call(TS_CALLER, [&](Thread& thread, Site site) {
    mask = join_call(thread, {name, mask, words}, site);
  });
  return mask;
}

void sync_lanes(std::uint32_t mask) noexcept {
  device_call(TS_CALLER, [&](Thread& thread, Site site) {
    std::array<std::uint64_t, kWarpSize> words{};
    join_call(thread, {kSyncWarp, mask, words.data()}, site);
  });
}

std::uint32_t active_lanes() noexcept {
  std::uint32_t lanes = 0;
  device_call(TS_CALLER, [&](Thread& thread, Site site) { lanes = gather_active(thread, site); });
  return lanes;
}

void fence(bool whole_device) noexcept {
  device_call(TS_CALLER, [&](Thread& thread, Site /*site*/) {
    FencedClocks& fenced = thread.plain.clocks();
    thread.view.known.join(fenced.from_block);
    if (whole_device) thread.view.known.join(fenced.from_device);
    thread.view.release_into(fenced.to_block);
    thread.plain.just_fenced = true;
    if (!whole_device) return;
    fenced.to_device = fenced.to_block;
    thread.block->has_released = true;
  });
}

std::uint64_t begin_atomic(void* address, int bytes) noexcept {
  device_call(TS_CALLER, [&](Thread& thread, Site site) {
    require_aligned(thread, address, bytes, site);
    check_plain(thread, {address, bytes, Effect::kAtomic, site});
  });
  std::uint64_t value = 0;
  std::memcpy(&value, address, bytes);
  return value;
}

void end_atomic(void* address, int bytes, std::uint64_t value) noexcept {
  finish_atomic(*running_thread(), address, std::memcmp(address, &value, bytes) != 0);
  std::memcpy(address, &value, bytes);
}

// The bytes move at once, since another block may hold the variable when the copy is waited for.
void start_copy(void* to, const void* from, std::size_t bytes, std::size_t source_bytes) noexcept {
  device_call(TS_CALLER, [&](Thread& thread, Site site) {
    if ((bytes != 4 && bytes != 8 && bytes != 16) || source_bytes > bytes) {
      fail(Hazard::kMisuse, thread, site,
           text("copies ", source_bytes, " of ", bytes, " bytes; cp.async moves 4, 8 or 16"));
    }
    const auto size = static_cast<int>(bytes);
    require_aligned(thread, to, bytes, site);
    Accessor target = Accessor::of_async_copy(thread, Effect::kWrite, site);
    if (!check_if_shared(thread, target, {to, size, Effect::kWrite, site}, SharedOp::kAsyncCopy)) {
      fail(Hazard::kOutOfBounds, thread, site, "copies to an address outside shared memory");
    }
    std::memset(to, 0, bytes);
    if (source_bytes > 0) {
      Accessor source = Accessor::of_async_copy(thread, Effect::kRead, site);
      source.set_may_have_padding();
      source.global(from, static_cast<int>(source_bytes), size);
      std::memcpy(to, from, source_bytes);
    }
    thread.copies->in_flight.push_back({thread.copies->committed + 1, site, nullptr, {}});
  });
}

void commit_copy_group() noexcept {
  device_call(TS_CALLER, [](Thread& /*thread*/, Site site) { commit_copies(site); });
}

void wait_copy_groups(std::size_t pending) noexcept {
  device_call(TS_CALLER, [&](Thread& /*thread*/, Site site) {
    await_copies(static_cast<int>(pending), site);
  });
}

void refuse(const char* what, Site site) noexcept {
  if (running_thread() == nullptr) report_host_fault(Hazard::kNotModelled, site, what);
  device_call(site, [&](Thread& thread, Site /*site*/) {
    fail(Hazard::kNotModelled, thread, site, text("reaches ", what));
  });
}

void trap(const char* why) noexcept {
  device_call(TS_CALLER,
              [&](Thread& thread, Site site) { fail(Hazard::kMisuse, thread, site, why); });
}

}  // namespace tilesieve::hw::sim::cuda
