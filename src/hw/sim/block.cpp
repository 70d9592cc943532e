#include "hw/sim/block.hpp"

#include <algorithm>
#include <cstring>

#include "hw/sim/machine.hpp"

namespace tilesieve::hw::sim {

bool Phases::known_to_have_ended(int count, const View& view) {
  if (count <= 0 || view.follows({agent, count})) return true;
  const Record& last = record(count - 1);
  return !last.had_copies && std::ranges::all_of(last.arrivals, [&](const Arrival& arrival) {
    return view.follows(arrival.moment);
  });
}

void Phases::end() {
  gathering.raise({agent, ++ended});
  released = gathering;
  record(ended).arrivals.clear();
  record(ended).had_copies = false;
  wake(waiting);
}

Block::Block(Machine& machine, const Grid& grid, int index)
    : index(index),
      live_threads(grid.threads),
      shared_bytes(grid.shared_bytes),
      pages(grid.shared_bytes / sizeof(Page) + 1),
      shadow("shared memory", Space::kShared, grid.shared_bytes, false),
      threads(grid.threads),
      warps(grid.threads / kWarpSize),
      warpgroups(ceil_div(grid.threads, kWarpgroupSize)) {
  std::memset(pages.data(), kPoison, pages.size() * sizeof(Page));
  for (int i = 0; i < grid.threads; ++i) {
    Thread& thread = threads[i];
    thread.machine = &machine;
    thread.block = this;
    thread.warp = &warps[i / kWarpSize];
    thread.index = i;
    thread.view.now = {new_agent(), 1};
  }
  for (std::size_t i = 0; i < warps.size(); ++i) {
    warps[i].lanes = &threads[i * kWarpSize];
    warps[i].warpgroup = &warpgroups[i / kWarpsPerWarpgroup];
    warps[i].tensor_core = new_agent();
  }
  for (NamedBarrier& barrier : named_barriers) barrier.phases.agent = new_agent();

  // A block starts with an equal share of the multiprocessor's registers, in steps of eight.
  constexpr int kRegisterFile = 65536;
  for (Warpgroup& warpgroup : warpgroups) {
    warpgroup.registers =
        std::min(kRegisterFile / grid.blocks_per_multiprocessor / grid.threads / 8 * 8, 256);
  }
}

}  // namespace tilesieve::hw::sim
