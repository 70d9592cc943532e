#include "hw/sim/accessor.hpp"

#include <algorithm>
#include <bit>

namespace tilesieve::hw::sim {
namespace {

std::string byte_name(const Shadow& shadow, std::size_t cell, std::uint16_t bytes) {
  return text("byte ", cell + std::countr_zero(bytes), " of ", shadow.name());
}

bool is_ordinary(Path path) { return path == Path::kThread || path == Path::kAsyncCopy; }

// Nothing can follow the accesses of a block that ended without releasing any. So one of its reads
// or atomics races with whatever a later one of the same kind would, and large grids need not keep
// those.
void drop_redundant(const Machine& machine, Accesses& accesses) {
  constexpr std::size_t kFew = 8;
  if (accesses.size() < kFew || accesses.size() < accesses.capacity()) return;
  std::uint16_t covered = 0;
  const auto dropped = std::erase_if(accesses, [&](const Access& access) {
    if (access.effect == Effect::kWrite || access.relaxed) return false;
    if ((access.bytes & ~covered) == 0) return true;
    if (machine.ended_without_release(access.block)) covered |= access.bytes;
    return false;
  });
  if (dropped > 0) accesses.reserve(2 * accesses.size());
}

// Like fenced_since. A writer's fence counts only after its wait for the cp.async.
bool copy_is_fenced(Machine& machine, const Access& copy, const View& view, Space space) {
  const auto [groups, group] = copy.finished;
  if (view.fenced[static_cast<int>(space)].at(groups) >= group) return true;
  const std::vector<Epoch>& fences = machine.fences(groups, space);
  return group <= std::ssize(fences) && view.seen({groups.block, copy.thread}) > fences[group - 1];
}

}  // namespace

// The fence may be the writer's, before it signals, or the reader's, after it has waited.
bool fenced_since(Machine& machine, Moment write, const View& view, Space space) {
  if (view.fenced[static_cast<int>(space)].at(write.agent) >= write.epoch) return true;
  const std::vector<Epoch>& fences = machine.fences(write.agent, space);
  const auto fence = std::ranges::lower_bound(fences, write.epoch);
  return fence != fences.end() && view.seen(write.agent) > *fence;
}

Accessor::Accessor(Thread& thread, Effect effect, Site site)
    : thread_(thread),
      access_{.site = site,
              .finished = thread.view.now,
              .context = thread.last_wait,
              .thread = static_cast<std::int16_t>(thread.index),
              .effect = effect,
              .block = thread.block->index},
      views_(&thread.view, 1) {}

Accessor Accessor::of_async_copy(Thread& thread, Effect effect, Site site) {
  if (!thread.copies) thread.copies = std::make_unique<CopyGroups>(thread.block->new_agent());
  Accessor accessor(thread, effect, site);
  accessor.access_.finished = {thread.copies->agent, thread.copies->committed + 1};
  accessor.access_.path = Path::kAsyncCopy;
  return accessor;
}

std::byte* Accessor::shared(Block& block, std::uint32_t address, int bytes, int alignment) {
  if (std::int64_t{address} + bytes > block.shared_bytes) {
    fail(Hazard::kOutOfBounds, thread_, access_.site,
         text("reaches ", bytes, " bytes at ", static_cast<std::int32_t>(address),
              " in a shared memory of ", block.shared_bytes));
  }
  if ((address & (alignment - 1)) != 0) {
    fail(Hazard::kMisuse, thread_, access_.site,
         text("uses shared address ", address, ", which is not a multiple of ", alignment));
  }
  visit(block.shadow, address, bytes);
  return block.shared() + address;
}

void Accessor::global(const void* address, int bytes, int alignment) {
  if (address == nullptr) fail(Hazard::kOutOfBounds, thread_, access_.site, "uses a null pointer");
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) {
    fail(Hazard::kMisuse, thread_, access_.site,
         text("uses a global address that is not a multiple of ", alignment));
  }
  if (thread_.machine->grid().options.starts_early && !thread_.view.follows(kPreviousKernelEnded)) {
    fail(Hazard::kRace, thread_, access_.site,
         "reaches global memory while the previous kernel may still run\n"
         "  fix:    wait_for_previous_kernel before this");
  }
  Session& session = thread_.machine->session();
  if (!session.has_regions() && !thread_.machine->grid().instrumented) return;
  Session::Region* region = session.nearest_region(address);
  if (region == nullptr || !region->holds(address, bytes)) fail_outside_tensors(address, bytes);
  const std::size_t offset = region->offset_of(address);
  if (region->shadow) {
    visit(*region->shadow, offset, bytes);
  } else if (access_.effect != Effect::kRead) {
    fail(Hazard::kOutOfBounds, thread_, access_.site,
         text("writes byte ", offset, " of the input ", region->name));
  }
}

void Accessor::fail_outside_tensors(const void* address, int bytes) const {
  constexpr std::size_t kNear = 1 << 20;
  const Session::Region* region = thread_.machine->session().nearest_region(address);
  const bool is_cuda = thread_.machine->grid().cuda_shape != nullptr;
  if (region == nullptr && !is_cuda) {
    fail(Hazard::kNotModelled, thread_, access_.site,
         "reaches global memory, but no tensor is declared\n"
         "  fix:    Session::declare each tensor before the launch");
  }
  const char* outside =
      is_cuda ? "reaches outside every allocation" : "reaches outside every tensor";
  if (region == nullptr || region->distance_to(address) >= kNear) {
    fail(Hazard::kOutOfBounds, thread_, access_.site,
         text(outside, ": the memory is the host's or freed, or the index is far out of range"));
  }
  fail(Hazard::kOutOfBounds, thread_, access_.site,
       text(outside, ": ", bytes, " bytes at ", region->offset_of(address), " from the start of ",
            region->name, ", which has ", region->bytes));
}

void Accessor::visit(Shadow& shadow, std::size_t offset, int bytes) {
  if (!thread_.machine->finds_races()) return;
  shadow.for_cells(offset, bytes, [&](Shadow::Cell& cell, std::size_t start, std::uint16_t mask) {
    access_.bytes = mask;
    // Reads come first: where both are unordered, a reader that is overrun says more.
    if (access_.effect != Effect::kRead) {
      for (const Access& read : cell.reads) {
        if (!read.relaxed || !access_.is_strong()) order_after(read, shadow, start);
      }
    }
    for (const Access& write : cell.writes) {
      if ((write.bytes & mask) == 0 || write.finished == last_safe_write_) continue;
      if (write.is_strong() && access_.is_strong()) continue;
      order_after(write, shadow, start);
      last_safe_write_ = write.finished;
    }
    const auto unwritten = static_cast<std::uint16_t>(mask & ~cell.written);
    const bool is_padding = may_have_padding_ && unwritten != mask;
    if (unwritten != 0 && !is_padding) {
      Reporter& reporter = thread_.machine->reporter();
      if (access_.effect != Effect::kWrite || accumulates_) {
        throw reporter.unwritten(access_, thread_, cell, byte_name(shadow, start, unwritten));
      }
      reporter.note_first_write(access_, cell);
    }
    access_.overran = cell.reads.empty() && !cell.writes.empty();
    if (access_.path == Path::kAsyncCopy && access_.effect == Effect::kWrite) {
      access_.done_with_old = cell.readers_of_copy(mask);
    }
    if (shadow.space() == Space::kGlobal) {
      drop_redundant(*thread_.machine, access_.effect == Effect::kRead ? cell.reads : cell.writes);
    }
    cell.record(access_);
  });
}

// Ordinary writes reach wgmma and TMA only through a proxy fence. So does the news, which an
// ordinary flag brings, that another block's store has finished. And without one, TMA can overwrite
// shared memory that an ordinary load has yet to read.
bool Accessor::needs_fence(const Access& earlier, Space space) const {
  if (is_ordinary(access_.path)) return false;
  if (earlier.effect == Effect::kRead) return is_ordinary(earlier.path) && space == Space::kShared;
  return is_ordinary(earlier.path) ||
         (space == Space::kGlobal && earlier.block != thread_.block->index);
}

void Accessor::order_after(const Access& earlier, const Shadow& shadow, std::size_t offset) {
  const std::uint16_t common = earlier.bytes & access_.bytes;
  if (common == 0) return;
  Machine& machine = *thread_.machine;
  for (const View& view : views_) {
    for (int i = 0; i < earlier.agents; ++i) {
      Moment finished = earlier.finished;
      finished.agent.index += i;
      if (view.follows(finished)) continue;
      Access first = earlier;
      first.finished = finished;
      first.thread = static_cast<std::int16_t>(first.thread + i * kWarpSize);
      throw machine.reporter().race(first, access_, thread_, byte_name(shadow, offset, common));
    }
    if (!needs_fence(earlier, shadow.space())) continue;
    const bool is_fenced = earlier.path == Path::kAsyncCopy
                               ? copy_is_fenced(machine, earlier, view, shadow.space())
                               : fenced_since(machine, earlier.finished, view, shadow.space());
    if (!is_fenced) {
      throw machine.reporter().missing_fence(earlier, access_, shadow.space(),
                                             byte_name(shadow, offset, common));
    }
  }
}

}  // namespace tilesieve::hw::sim
