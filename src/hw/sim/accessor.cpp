#include "hw/sim/accessor.hpp"

#include <algorithm>
#include <bit>

namespace tilesieve::hw::sim {
namespace {

std::string byte_name(const Shadow& shadow, std::size_t cell, std::uint16_t bytes) {
  return text("byte ", cell + std::countr_zero(bytes), " of ", shadow.name());
}

bool is_ordinary(Path path) { return path == Path::kThread || path == Path::kAsyncCopy; }

}  // namespace

// The fence may be the writer's, before it signals, or the reader's, after it has waited.
bool fenced_since(Machine& machine, Moment write, const View& view, Space space) {
  if (view.fenced[static_cast<int>(space)].at(write.agent) >= write.epoch) return true;
  const std::vector<Epoch>& fences = machine.fences(write.agent, space);
  const auto fence = std::ranges::lower_bound(fences, write.epoch);
  return fence != fences.end() && view.seen(write.agent) > *fence;
}

Accessor::Accessor(Thread& thread, Effect effect, Site site)
    : Accessor(thread,
               {site, thread.view.now, thread.last_wait, static_cast<std::int16_t>(thread.index),
                Path::kThread, effect},
               {&thread.view, 1}) {}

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
  if (!session.has_regions()) return;
  Session::Region* region = session.region_at_or_before(address);
  if (region == nullptr) {
    fail(Hazard::kOutOfBounds, thread_, access_.site, "reaches memory below every tensor");
  }
  const std::size_t offset = static_cast<const std::byte*>(address) - region->data;
  if (offset + bytes > region->bytes) {
    fail(Hazard::kOutOfBounds, thread_, access_.site,
         text("reaches outside every tensor: ", bytes, " bytes at ", offset, " from the start of ",
              region->name, ", which has ", region->bytes));
  }
  if (region->shadow) {
    visit(*region->shadow, offset, bytes);
  } else if (access_.effect != Effect::kRead) {
    fail(Hazard::kOutOfBounds, thread_, access_.site,
         text("writes byte ", offset, " of the input ", region->name));
  }
}

void Accessor::visit(Shadow& shadow, std::size_t offset, int bytes) {
  if (!thread_.machine->finds_races()) return;
  shadow.for_cells(offset, bytes, [&](Shadow::Cell& cell, std::size_t start, std::uint16_t mask) {
    access_.bytes = mask;
    // Reads come first: where both are unordered, a reader that is overrun says more.
    if (access_.effect != Effect::kRead) {
      for (const Access& read : cell.reads) order_after(read, shadow, start);
    }
    for (const Access& write : cell.writes) {
      if ((write.bytes & mask) == 0 || write.finished == last_safe_write_) continue;
      if (write.effect == Effect::kAtomic && access_.effect == Effect::kAtomic) continue;
      order_after(write, shadow, start);
      last_safe_write_ = write.finished;
    }
    const auto unwritten = static_cast<std::uint16_t>(mask & ~cell.written);
    if (unwritten != 0) {
      Reporter& reporter = thread_.machine->reporter();
      if (access_.effect != Effect::kWrite || accumulates_) {
        throw reporter.unwritten(access_, thread_, cell, byte_name(shadow, start, unwritten));
      }
      reporter.note_first_write(access_, cell);
    }
    access_.overran = cell.reads.empty() && !cell.writes.empty();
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
    if (needs_fence(earlier, shadow.space()) &&
        !fenced_since(machine, earlier.finished, view, shadow.space())) {
      throw machine.reporter().missing_fence(earlier, access_, shadow.space(),
                                             byte_name(shadow, offset, common));
    }
  }
}

}  // namespace tilesieve::hw::sim
