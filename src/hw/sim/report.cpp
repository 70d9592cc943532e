#include "hw/sim/report.hpp"

#include <algorithm>
#include <utility>

#include "hw/sim/cuda/words.hpp"

namespace tilesieve::hw::sim {
namespace {

constexpr std::size_t kSignalsKept = 512;

std::string action_of(const Access& access) {
  const bool reads = access.effect == Effect::kRead;
  switch (access.path) {
    case Path::kAsyncCopy:
      return reads ? "cp.async's read" : "cp.async";
    case Path::kWgmma:
      return "wgmma read";
    case Path::kTmaLoad:
      return reads ? "TMA load's read" : "TMA load";
    case Path::kTmaStore:
      return reads ? "TMA store's read" : "TMA store";
    default:
      return access.effect == Effect::kAtomic ? "atomic" : reads ? "load" : "store";
  }
}

const char* headline(const Access& first, const Access& second) {
  if (second.effect == Effect::kRead) return " is read before its write is known to have finished";
  if (first.effect == Effect::kRead) return " is overwritten while it may still be read";
  return " is written twice in no fixed order";
}

bool is_refill(const Access& copy, const Access& load) {
  return copy.path == Path::kAsyncCopy && copy.effect == Effect::kWrite &&
         load.path == Path::kThread && load.effect == Effect::kRead;
}

// The wait by which an asynchronous access's own issuer learns that it has finished.
std::string own_wait(const Access& access, const std::string& pending) {
  if (access.path == Path::kWgmma) return text("wgmma_wait", pending);
  if (access.path == Path::kAsyncCopy) return text("wait_copies", pending);
  return text(access.effect == Effect::kRead ? "wait_stores_read" : "wait_stores_done", pending);
}

}  // namespace

std::string Reporter::who(int block, int thread) const {
  if (cuda_shape_ != nullptr) return cuda::thread_name(*cuda_shape_, block, thread);
  const char* role = roles_[thread] != nullptr ? roles_[thread] : "a thread";
  return text(role, " (block ", block, ", warp ", thread / kWarpSize, ", lane ", thread % kWarpSize,
              ')');
}

std::string Reporter::who(const Thread& thread) const {
  return who(thread.block->index, thread.index);
}

std::string Reporter::phase_name(BarrierPhase phase) const {
  const BarrierName& barrier = barriers_.at(phase.barrier);
  if (barrier.name == nullptr) {
    return text("phase ", phase.phase, " of the barrier at shared byte ", phase.barrier,
                " (set up at ", barrier.initialised, ')');
  }
  const std::string iteration =
      phase.phase < 0 ? "first use"
                      : text("iteration ", phase.phase * barrier.stages + barrier.stage);
  return text('`', barrier.name, "` of stage ", barrier.stage, ", ", iteration, " (ring at ",
              barrier.initialised, ')');
}

std::string Reporter::describe(const Access& access) const {
  std::string words =
      text(action_of(access), " at ", access.site, " by ", who(access.block, access.thread));
  if (access.context.barrier < 0) return words;
  return text(words, "\n          ", access.path == Path::kTmaLoad ? "counted on " : "after ",
              phase_name(access.context));
}

std::string Reporter::describe(const Signal& signal) const {
  const std::string sender =
      text("\n          which ", who(signal.sender.agent.block, signal.sender.agent.index),
           " signals at ", signal.site);
  switch (signal.kind) {
    case Signal::Kind::kMBarrier:
      return phase_name({signal.number, signal.phase}) + sender;
    case Signal::Kind::kNamedBarrier:
      return (signal.number == 0 ? "sync_block" : text("named barrier ", signal.number)) + sender;
    default:
      return text("the flag's value ", signal.number, sender);
  }
}

void Reporter::note(Signal signal) {
  if (unordered_) consider(signal);
  if (signals_.size() == kSignalsKept) signals_.pop_front();
  signals_.push_back(std::move(signal));
}

// A ring's other barrier for the same stage, or -1.
int Reporter::emptied_barrier_of(int filled) const {
  const BarrierName& own = barriers_.at(filled);
  for (auto other = barriers_.upper_bound(filled); other != barriers_.end(); ++other) {
    if (own.name != nullptr && other->second.name != nullptr && other->second.stage == own.stage) {
      return other->first;
    }
  }
  return -1;
}

// The narrowest wait is for the earliest signal that follows the first access.
void Reporter::consider(const Signal& signal) {
  if (!unordered_) return;
  const auto& [first, second] = *unordered_;
  const bool reaches =
      signal.kind == Signal::Kind::kFlag || signal.sender.agent.block == second.block;
  if (!reaches || !View{signal.sender, signal.known}.follows(first.finished)) return;
  // A load must wait for the readers of the load before it, not merely for that load to land.
  if (first.path == Path::kTmaLoad && first.effect == Effect::kWrite) {
    const int emptied = emptied_barrier_of(first.context.barrier);
    if (signal.kind != Signal::Kind::kMBarrier || (emptied >= 0 && signal.number != emptied))
      return;
  }
  advice_ = text("before the second, wait for ", describe(signal));
  unordered_.reset();
}

// The commonest race of all: the second did wait, for a signal that came before the first was over.
std::string Reporter::early_signal(const Access& first, const Access& second) const {
  if (first.effect != Effect::kRead) return "";
  const BarrierPhase awaited =
      second.path == Path::kTmaLoad
          ? BarrierPhase{emptied_barrier_of(second.context.barrier), second.context.phase - 1}
          : second.context;
  for (const Signal& signal : signals_) {
    if (signal.kind != Signal::Kind::kMBarrier || signal.number != awaited.barrier ||
        signal.phase != awaited.phase || signal.sender.agent.block != first.block ||
        signal.sender.agent.index / kWarpSize != first.thread / kWarpSize ||
        View{signal.sender, signal.known}.follows(first.finished)) {
      continue;
    }
    return text("the signal at ", signal.site, " comes too early: give it after the first",
                first.path == Path::kThread ? "" : text("'s ", own_wait(first, "")));
  }
  return "";
}

void Reporter::advise(const Access& first, const Access& second, const Thread& thread) {
  const bool same_block = first.block == second.block;
  const bool same_warp = same_block && first.thread / kWarpSize == second.thread / kWarpSize;
  const bool after_load = first.path == Path::kTmaLoad && second.path != Path::kTmaLoad &&
                          first.finished.agent.block == second.block;
  const auto leaving = [&](int committed) {
    const int newer = committed - first.finished.epoch;
    return newer < 0 ? text("commit the first, then ", own_wait(first, "<0>"), " before the second")
                     : text(own_wait(first, text('<', newer, '>')), " before the second");
  };
  if (is_refill(second, first)) {
    advise_on_refill();
  } else if (cuda_shape_ != nullptr) {
    advice_ = cuda::advice(first, second, thread);
  } else if (after_load && first.overran && first.context.phase > 0) {
    const int emptied = emptied_barrier_of(first.context.barrier);
    advice_ = text("the first replaced what nothing had read yet: before it, wait for ",
                   emptied < 0 ? "the readers" : phase_name({emptied, first.context.phase - 1}));
  } else if (after_load) {
    advice_ = text("before the second, wait for ", phase_name(first.context));
  } else if (first.path == Path::kWgmma && same_warp) {
    advice_ = leaving(thread.warp->warpgroup->committed);
  } else if (first.path == Path::kTmaStore && same_block && first.thread == thread.index) {
    advice_ = leaving(static_cast<int>(thread.stores->groups.size()) - 1);
  } else if (first.path == Path::kAsyncCopy && same_block && first.thread == thread.index) {
    advice_ = leaving(thread.copies->committed);
  } else if (first.path == Path::kThread && same_warp) {
    advice_ = "sync_warp between the two";
  } else {
    const bool waited = first.path != Path::kThread && first.path != Path::kTmaLoad;
    advice_ = text("no signal follows the first: ",
                   waited ? text("after its ", own_wait(first, ""), ", ") : "",
                   same_block ? "arrive on a barrier" : "release a flag",
                   ", and wait for that before the second");
    unordered_ = {first, second};
    for (const Signal& signal : signals_) consider(signal);
    early_signal_ = early_signal(first, second);
  }
}

// Either side may be the one out of place, so this names both.
void Reporter::advise_on_refill() {
  const bool is_cuda = cuda_shape_ != nullptr;
  const char* barrier = is_cuda ? "__syncthreads()" : "sync_block";
  advice_ = text(barrier, " after the loads from this stage, before the copy that refills it",
                 "\n  or:     if the load is meant to see the new bytes, ",
                 is_cuda ? "__pipeline_wait_prior" : "wait_copies", " and ", barrier, " before it");
}

Fault Reporter::describe_race(const Access& first, const Access& second,
                              const std::string& where) const {
  return {Hazard::kRace, text(where, headline(first, second), "\n  first:  ", describe(first),
                              "\n  second: ", describe(second))};
}

Fault Reporter::race(const Access& first, const Access& second, const Thread& thread,
                     const std::string& where) {
  // A reader that has yet to read a stage's old bytes is late for those, not early for the new.
  const bool overtaken = is_refill(first, second) && !first.done_with_old.has(second.thread);
  const Access& earlier = overtaken ? second : first;
  const Access& later = overtaken ? first : second;
  Fault fault = describe_race(earlier, later, where);
  if (!closed_) {
    race_ = fault;
    advise(earlier, later, thread);
  }
  return fault;
}

Fault Reporter::unwritten(const Access& read, const Thread& thread, const Shadow::Cell& cell,
                          const std::string& where) {
  if (!closed_) early_read_ = {read, &thread, &cell, where};
  return {Hazard::kUnwritten,
          text(where, " is read, but nothing writes it\n  read:   ", describe(read))};
}

void Reporter::note_first_write(const Access& write, const Shadow::Cell& cell) {
  if (!early_read_ || early_read_->cell != &cell || (write.bytes & early_read_->read.bytes) == 0) {
    return;
  }
  const EarlyRead early = *std::exchange(early_read_, std::nullopt);
  race_ = describe_race(write, early.read, early.where);
  advise(write, early.read, *early.thread);
}

void Reporter::suspect(const Fault& fault) {
  if (!closed_ && !suspicion_) suspicion_ = fault;
}

std::optional<Fault> Reporter::verdict(const std::optional<Fault>& fault) const {
  if (!race_) return suspicion_ ? suspicion_ : fault;
  const std::string first_choice = early_signal_.empty() ? "" : early_signal_ + "\n  or:     ";
  return Fault(Hazard::kRace, text(race_->what(), "\n  fix:    ", first_choice, advice_));
}

Fault Reporter::missing_fence(const Access& first, const Access& second, Space space,
                              const std::string& where) const {
  return {Hazard::kMissingFence,
          text(where, " reaches the asynchronous proxy without a fence\n  first:  ",
               describe(first), "\n  second: ", describe(second), "\n  fix:    ",
               space == Space::kShared ? "fence_async_shared before each signal, or after the wait"
                                       : "fence_async_global after the wait, before the second")};
}

Fault Reporter::wrong_byte_count(const MBarrier& barrier, int block) const {
  std::string report = text("block ", block, " expects ", barrier.expected_bytes, " bytes on ",
                            phase_name({barrier.address, barrier.phases.ended}),
                            ", but copies bring ", barrier.issued_bytes);
  if (barrier.last_expect.file != nullptr) report += text("\n  expected at ", barrier.last_expect);
  if (barrier.last_copy.file != nullptr) report += text("\n  copied at ", barrier.last_copy);
  return {Hazard::kByteCount, report};
}

std::string Reporter::describe(const Sleep& sleep) const {
  std::string words = text(sleep.call, " at ", sleep.site);
  if (const MBarrier* barrier = sleep.mbarrier) {
    return text(words, "\n      for ", phase_name({barrier->address, barrier->phases.ended}),
                ", which lacks ", barrier->missing_arrivals, " of ", barrier->arrivals,
                " arrivals");
  }
  if (sleep.named != nullptr) {
    return text(words, "\n      on barrier ", sleep.value, ", which has ", sleep.named->arrived,
                " of ", sleep.named->expected, " threads");
  }
  if (sleep.flag != nullptr) {
    return text(words, "\n      for the value ", sleep.value, "; the flag holds ", *sleep.flag);
  }
  return words;
}

Fault Reporter::deadlock(std::span<const std::unique_ptr<Block>> blocks, int unstarted) const {
  std::string report = "every thread that is left waits";
  if (unstarted > 0) report += text(", and ", unstarted, " blocks have no room to start");
  for (const auto& block : blocks) {
    std::vector<std::pair<std::string, std::vector<int>>> places;
    for (const Thread& thread : block->threads) {
      if (thread.exited) continue;
      const MBarrier* barrier = thread.sleep.mbarrier;
      if (barrier != nullptr && barrier->missing_arrivals == 0 && barrier->issued_bytes > 0) {
        return wrong_byte_count(*barrier, block->index);
      }
      const std::string place = describe(thread.sleep);
      auto found = std::ranges::find(places, place, [](const auto& entry) { return entry.first; });
      if (found == places.end()) found = places.insert(found, {place, {}});
      found->second.push_back(thread.index);
    }
    for (const auto& [place, threads] : places) {
      report +=
          text("\n  ", who(block->index, threads.front()),
               threads.size() > 1 ? text(" and ", threads.size() - 1, " more") : "", " in ", place);
    }
  }
  return {Hazard::kDeadlock, report};
}

}  // namespace tilesieve::hw::sim
