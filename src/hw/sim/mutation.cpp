#include "hw/sim/mutation.hpp"

namespace tilesieve::hw::sim {

const char* name_of(Damage damage) {
  switch (damage) {
    case Damage::kSkipWait:
      return "skip wait";
    case Damage::kFlipParity:
      return "flip parity";
    case Damage::kSkipArrive:
      return "skip arrive";
    case Damage::kExpectFewerBytes:
      return "expect fewer bytes";
    case Damage::kExpectMoreBytes:
      return "expect more bytes";
    case Damage::kSkipSyncWarp:
      return "skip sync_warp";
    case Damage::kSkipSyncBlock:
      return "skip sync_block";
    case Damage::kArriveWithoutWaiting:
      return "only arrive";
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
      return "weaken wgmma_wait";
    case Damage::kSkipStoreCommit:
      return "skip commit_stores";
    case Damage::kLeaveStorePending:
      return "weaken wait_stores";
    case Damage::kWaitOnlyForReads:
      return "wait for reads only";
    case Damage::kRelaxRelease:
      return "relax store_release";
    case Damage::kSkipFlagWait:
      return "skip wait_until_equal";
    case Damage::kSkipCopyCommit:
      return "skip commit_copies";
    case Damage::kLeaveCopyPending:
      return "weaken wait_copies";
  }
  return "";
}

std::ostream& operator<<(std::ostream& out, const Mutation& mutation) {
  return out << mutation.file << ':' << mutation.line << " \"" << name_of(mutation.damage) << '"';
}

}  // namespace tilesieve::hw::sim
