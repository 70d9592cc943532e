#include "hw/sim/mutation.hpp"

namespace tilesieve::hw::sim {

const char* name_of(Damage damage) {
  switch (damage) {
    case Damage::kSkipWait:
      return "skip wait";
    case Damage::kFlipParity:
      return "wait for the other parity";
    case Damage::kSkipArrive:
      return "skip arrive";
    case Damage::kExpectFewerBytes:
      return "expect too few bytes";
    case Damage::kExpectMoreBytes:
      return "expect too many bytes";
    case Damage::kSkipSyncWarp:
      return "skip sync_warp";
    case Damage::kSkipSyncBlock:
      return "skip sync_block";
    case Damage::kArriveWithoutWaiting:
      return "arrive at named barrier without waiting";
    case Damage::kSkipNamedArrive:
      return "skip named_barrier_arrive";
    case Damage::kSkipProxyFence:
      return "skip proxy fence";
    case Damage::kSkipInitFence:
      return "skip fence_barrier_init";
    case Damage::kSkipWgmmaFence:
      return "skip wgmma_fence";
    case Damage::kSkipWgmmaCommit:
      return "skip wgmma_commit";
    case Damage::kLeaveWgmmaPending:
      return "leave one more wgmma group pending";
    case Damage::kSkipStoreCommit:
      return "skip commit_stores";
    case Damage::kLeaveStorePending:
      return "leave one more store group pending";
    case Damage::kWaitOnlyForReads:
      return "wait only until stores have read";
    case Damage::kRelaxRelease:
      return "store flag without release";
    case Damage::kSkipFlagWait:
      return "skip wait_until_equal";
  }
  return "";
}

}  // namespace tilesieve::hw::sim
