#include "hw/sim/plain.hpp"

#include <link.h>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

namespace tilesieve::hw::sim {
namespace {

// Reads of one address after which a thread counts as spinning.
constexpr int kStrongRepeats = 2;
constexpr int kPlainRepeats = 4096;

struct Range {
  const void* start;
  std::size_t bytes;

  [[nodiscard]] bool holds(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start) <
           bytes;
  }
};

int add_constants_of(dl_phdr_info* module, std::size_t /*size*/, void* ranges) {
  for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
    if (segment.p_type == PT_GNU_RELRO ||
        (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) == 0)) {
      static_cast<std::vector<Range>*>(ranges)->push_back(
          {reinterpret_cast<const void*>(module->dlpi_addr + segment.p_vaddr), segment.p_memsz});
    }
  }
  return 0;
}

// Literals and constant tables.
bool is_constant(const void* address) {
  thread_local std::vector<Range> ranges;
  const auto holds = [&](const Range& range) { return range.holds(address); };
  if (std::ranges::any_of(ranges, holds)) return true;
  ranges.clear();  // a library may have been loaded since
  dl_iterate_phdr(add_constants_of, &ranges);
  return std::ranges::any_of(ranges, holds);
}

// The seam's inline functions read the thread's own record.
bool is_harmless_read(const Thread& thread, const void* address) {
  const Grid& grid = thread.machine->grid();
  if (Range{grid.params, static_cast<std::size_t>(grid.params_bytes)}.holds(address)) return true;
  if (Range{&thread, sizeof(thread)}.holds(address)) return true;
  if (Range{thread.block->shared(), static_cast<std::size_t>(grid.shared_bytes)}.holds(address)) {
    return false;
  }
  const Session::Region* region = thread.machine->session().nearest_region(address);
  return (region == nullptr || region->distance_to(address) > 0) && is_constant(address);
}

void count_banks(Thread& thread, const PlainAccess& access, SharedOp op, std::ptrdiff_t offset) {
  if (!thread.machine->session().options().count_banks) return;
  const auto bits = static_cast<int>(access.bytes | offset | (access.is_struct ? 4 : 16));
  const int width = bits & -bits;
  for (int byte = 0; byte < access.bytes; byte += width) {
    thread.warp->banks.record(access.site, op, width, thread.lane(), offset + byte);
  }
}

// An overrun of the seam's shared memory lands on the host's heap, perhaps near a tensor.
bool is_near_seam_memory(Thread& thread, const void* address) {
  constexpr std::size_t kNear = 1 << 16;
  Block& block = *thread.block;
  if (block.shared_bytes == 0) return false;
  const Session::Region shared{block.shared(), static_cast<std::size_t>(block.shared_bytes)};
  const std::size_t distance = shared.distance_to(address);
  if (distance == 0 || distance > kNear) return distance == 0;
  const Session::Region* region = thread.machine->session().nearest_region(address);
  return distance < (region != nullptr ? region->distance_to(address) : sizeof(Block::Page));
}

void let_others_run(Thread& thread, const PlainAccess& access, bool is_strong) {
  PlainState& state = thread.plain;
  state.repeats = access.address == state.last_address ? state.repeats + 1 : 0;
  state.last_address = access.address;
  if (state.repeats >= (is_strong ? kStrongRepeats : kPlainRepeats)) {
    thread.machine->pause(thread, state.repeats, access.site);
    state.repeats = 0;
  } else if (is_strong) {
    thread.machine->yield(thread);
  }
}

void note_write(Thread& thread) {
  thread.plain.last_address = nullptr;
  thread.plain.just_fenced = false;
  thread.machine->note_progress();
}

void observe(Thread& thread, const void* address) {
  const auto signal = thread.block->signals.find(address);
  if (signal != thread.block->signals.end()) thread.plain.clocks().from_block.join(signal->second);
  if (const Flag* flag = thread.machine->find_flag(address)) {
    thread.plain.clocks().from_device.join(flag->released);
  }
}

// Atomics and volatile accesses go past the SM's cache, so they need no fence after the signal.
std::optional<View> uncached_view(const Thread& thread, const PlainAccess& access) {
  const FencedClocks* fenced = thread.plain.fenced.get();
  if (fenced == nullptr || (!access.is_volatile && access.effect != Effect::kAtomic)) return {};
  View view = thread.view;
  view.known.join(fenced->from_block);
  view.known.join(fenced->from_device);
  return view;
}

void release(Thread& thread, const void* address) {
  const FencedClocks* fenced = thread.plain.fenced.get();
  if (fenced == nullptr) return;
  thread.block->signals[address].join(fenced->to_block);
  if (SharedVariable::around(address) != nullptr) return;  // another block has another variable
  Flag& flag = thread.machine->flag(address);
  flag.released.join(fenced->to_device);
  wake(flag.waiting);
}

}  // namespace

bool check_if_shared(Thread& thread, Accessor& accessor, const PlainAccess& access, SharedOp op) {
  std::ptrdiff_t offset = 0;
  if (SharedVariable* variable = SharedVariable::around(access.address)) {
    offset = variable->offset_of(access.address);
    if (offset < 0 || static_cast<std::size_t>(offset + access.bytes) > variable->bytes()) {
      fail(Hazard::kOutOfBounds, thread, access.site,
           text("reaches ", access.bytes, " bytes at ", offset, " from the start of ",
                variable->name(), ", which has ", variable->bytes()));
    }
    accessor.visit(variable->put_in_place(*thread.block).shadow, offset, access.bytes);
  } else if (is_near_seam_memory(thread, access.address)) {
    offset = static_cast<const std::byte*>(access.address) - thread.block->shared();
    accessor.shared(static_cast<std::uint32_t>(offset), access.bytes, 1);
  } else {
    return false;
  }
  count_banks(thread, access, op, offset);
  return true;
}

// A volatile store is a signal only right after a fence. Any other is data, and can race.
void check_plain(Thread& thread, const PlainAccess& access) {
  if (access.bytes == 0 || thread.fiber.has_on_stack(access.address)) return;
  const bool reads = access.effect == Effect::kRead;
  const bool writes = access.effect == Effect::kWrite;
  const bool relaxed = access.is_volatile && (reads || thread.plain.just_fenced);
  if (reads && SharedVariable::around(access.address) == nullptr &&
      is_harmless_read(thread, access.address)) {
    return;
  }
  if (writes) {
    note_write(thread);
  } else {
    let_others_run(thread, access, relaxed || !reads);
    if (relaxed || !reads) observe(thread, access.address);
  }
  Accessor accessor(thread, access.effect, access.site);
  const std::optional<View> uncached = uncached_view(thread, access);
  if (uncached) accessor.set_view(*uncached);
  if (relaxed) accessor.set_relaxed();
  if (reads && (access.is_struct || access.bytes == 16)) accessor.set_may_have_padding();
  const SharedOp op = reads ? SharedOp::kLoad : writes ? SharedOp::kStore : SharedOp::kAtomic;
  if (!check_if_shared(thread, accessor, access, op)) {
    accessor.global(access.address, access.bytes, 1);
  }
  if (writes && relaxed) release(thread, access.address);
}

void finish_atomic(Thread& thread, const void* address, bool changed) {
  if (changed) note_write(thread);
  release(thread, address);
}

}  // namespace tilesieve::hw::sim
