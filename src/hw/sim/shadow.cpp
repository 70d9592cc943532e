#include "hw/sim/shadow.hpp"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace tilesieve::hw::sim {
namespace {

void overwrite(Accesses& accesses, std::uint16_t bytes) {
  for (Access& access : accesses) access.bytes &= ~bytes;
  std::erase_if(accesses, [](const Access& access) { return access.bytes == 0; });
}

auto source_of(const Access& access) {
  return std::tuple(access.finished.agent.block, access.finished.agent.index, access.agents,
                    access.bytes, access.is_strong());
}

// Memory that is read for ever and never written must not grow: an agent's last access stands for
// its earlier ones.
void append(Accesses& accesses, const Access& access) {
  constexpr std::size_t kLong = 1024;
  if (accesses.size() >= kLong && accesses.size() == accesses.capacity()) {
    std::ranges::reverse(accesses);
    std::ranges::stable_sort(accesses, {}, source_of);
    accesses.erase(std::ranges::unique(accesses, {}, source_of).begin(), accesses.end());
    accesses.reserve(2 * accesses.size());
  }
  accesses.push_back(access);
}

}  // namespace

void Shadow::Cell::record(const Access& access) {
  if (access.effect == Effect::kWrite) {
    overwrite(reads, access.bytes);
    overwrite(writes, access.bytes);
    written |= access.bytes;
  }
  append(access.effect == Effect::kRead ? reads : writes, access);
}

ThreadSet Shadow::Cell::readers_of_copy(std::uint16_t bytes) const {
  const auto is_copy = [&](const Access& write) {
    return write.path == Path::kAsyncCopy && (write.bytes & bytes) != 0;
  };
  if (std::ranges::none_of(writes, is_copy)) return {~0U, ~0U};
  ThreadSet readers;
  for (const Access& read : reads) {
    if ((read.bytes & bytes) != 0) readers.add(read.thread);
  }
  return readers;
}

Shadow::Shadow(std::string name, Space space, std::size_t bytes, bool written)
    : name_(std::move(name)), space_(space) {
  auto& [arena, cells] = *store_;
  const auto count = ceil_div<std::size_t>(bytes, kCellBytes);
  const std::uint16_t written_bytes = written ? 0xffff : 0;
  cells.reserve(count);
  while (cells.size() < count) cells.push_back({Accesses(&arena), Accesses(&arena), written_bytes});
}

void Shadow::mark_written(std::size_t offset, std::size_t bytes) {
  for_cells(offset, bytes,
            [](Cell& cell, std::size_t /*start*/, std::uint16_t mask) { cell.written |= mask; });
}

void Shadow::forget_accesses() {
  for (Cell& cell : store_->cells) {
    cell.writes.clear();
    cell.reads.clear();
  }
}

}  // namespace tilesieve::hw::sim
