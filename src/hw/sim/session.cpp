#include "hw/sim/session.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "hw/sim/fault.hpp"

namespace tilesieve::hw::sim {
namespace {

thread_local Session* innermost = nullptr;

}  // namespace

Session::Session(Options options)
    : options_(std::move(options)), outer_(std::exchange(innermost, this)) {}

Session::~Session() { innermost = outer_; }

Session* Session::current() { return innermost; }

void Session::declare(const std::string& name, const void* data, std::size_t bytes,
                      Contents contents) {
  if (bytes == 0) return;
  Region region{static_cast<const std::byte*>(data), bytes, std::nullopt, name};
  if (contents == Contents::kUnwritten) std::memset(const_cast<void*>(data), kPoison, bytes);
  if (contents != Contents::kInput) {
    region.shadow.emplace(name, Space::kGlobal, bytes, contents == Contents::kWritten);
  }
  regions_.insert_or_assign(region.data, std::move(region));
}

void Session::require_written(const void* data) {
  Region& region = regions_.at(static_cast<const std::byte*>(data));
  if (!options_.find_races || !region.shadow) return;
  region.shadow->for_cells(
      0, region.bytes, [&](Shadow::Cell& cell, std::size_t start, std::uint16_t mask) {
        if ((mask & ~cell.written) == 0) return;
        throw Fault(Hazard::kUnfinished,
                    text("unfinished work: nothing wrote byte ",
                         start + std::countr_one(cell.written), " of ", region.name));
      });
}

std::set<Mutation> Session::possible_mutations() const {
  std::set<Mutation> mutations;
  for (const auto& [point, mutated] : mutated_) {
    const auto& [file, line, damage] = point;
    mutations.insert({file_of({file, line}), line, damage});
  }
  return mutations;
}

bool Session::suffers(Damage damage, Site site) {
  const auto [entry, is_new] = mutated_.try_emplace({site.file, site.line, damage}, false);
  if (is_new && options_.mutation) {
    entry->second = *options_.mutation == Mutation{file_of(site), site.line, damage};
  }
  return entry->second;
}

std::size_t Session::Region::distance_to(const void* address) const {
  const std::ptrdiff_t offset = offset_of(address);
  if (offset < 0) return -offset;
  return static_cast<std::size_t>(offset) < bytes ? 0 : offset - bytes + 1;
}

Session::Region* Session::nearest_region(const void* address) {
  if (regions_.empty()) return nullptr;
  const auto after = regions_.upper_bound(static_cast<const std::byte*>(address));
  if (after == regions_.begin()) return &after->second;
  Region& before = std::prev(after)->second;
  if (after == regions_.end()) return &before;
  return before.distance_to(address) <= after->second.distance_to(address) ? &before
                                                                           : &after->second;
}

void Session::forget_accesses() {
  for (auto& [data, region] : regions_) {
    if (region.shadow) region.shadow->forget_accesses();
  }
}

}  // namespace tilesieve::hw::sim
