// Remote arrivals, stores and multicast are beside their local forms, in mbarrier.cpp and tma.cpp.
#include "hw/sim/seam/cluster.hpp"

#include <cstring>
#include <span>

#include "hw/sim/accessor.hpp"

namespace tilesieve::hw {

using namespace sim;

Block& sim::block_at(Thread& thread, int rank, Site site) {
  const std::vector<Block*>& blocks = thread.block->cluster->blocks;
  if (rank < 0 || rank >= std::ssize(blocks)) {
    fail(Hazard::kOutOfBounds, thread, site,
         text("names block ", rank, " in a cluster of ", blocks.size()));
  }
  Block& block = *blocks[rank];
  if (&block != thread.block && thread.machine->finds_races()) {
    block.visits[{thread.view.now.agent.block, thread.index}] = {thread.view.now, site};
  }
  return block;
}

int cluster_rank() {
  const Thread& thread = this_thread();
  return thread.block->index % thread.machine->grid().options.cluster_blocks;
}

void sync_cluster(Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipSyncBlock, site)) return;
  meet_warp(thread, "sync_cluster", site, [&] {
    Cluster& cluster = *thread.block->cluster;
    const std::span lanes(thread.warp->lanes, kWarpSize);
    for (Thread& lane : lanes) lane.view.release_into(cluster.gathering);
    if (++cluster.arrived_warps < std::ssize(cluster.blocks) * std::ssize(thread.block->warps)) {
      thread.machine->sleep(thread, cluster.waiting, {"sync_cluster", site});
      return;
    }
    for (Block* block : cluster.blocks) {
      for (Thread& member : block->threads) member.view.known = cluster.gathering;
    }
    cluster.arrived_warps = 0;
    wake(cluster.waiting);
  });
}

Vector<float, 4> load_shared_at(int rank, SharedAddress address, Site site) {
  Thread& thread = this_thread();
  Vector<float, 4> values{};
  constexpr int kBytes = sizeof(values);
  Block& block = block_at(thread, rank, site);
  std::memcpy(&values,
              Accessor(thread, Effect::kRead, site).shared(block, address.offset, kBytes, kBytes),
              kBytes);
  return values;
}

void wait_for_previous_kernel(Site site) {
  Thread& thread = this_thread();
  if (!suffers(thread, Damage::kSkipWait, site)) thread.view.known.raise(kPreviousKernelEnded);
}

}  // namespace tilesieve::hw
