// The ways in which a synchronisation point can be broken on purpose, to prove that checks notice.
#pragma once

#include <compare>
#include <cstdint>
#include <ostream>
#include <string>

namespace tilesieve::hw::sim {

enum class Damage : std::uint8_t {
  kSkipWait,
  kFlipParity,
  kSkipArrive,
  kExpectFewerBytes,
  kExpectMoreBytes,
  kSkipSyncWarp,
  kSkipSyncBlock,
  kArriveWithoutWaiting,
  kSkipNamedArrive,
  kSkipProxyFence,
  kSkipInitFence,
  kSkipWgmmaFence,
  kSkipWgmmaCommit,
  kLeaveWgmmaPending,
  kSkipStoreCommit,
  kLeaveStorePending,
  kWaitOnlyForReads,
  kRelaxRelease,
  kSkipFlagWait,
  kSkipCopyCommit,
  kLeaveCopyPending,
};

const char* name_of(Damage damage);

// Applies to every call that reaches the seam from one line.
struct Mutation {
  std::string file;  // as file_of gives it
  int line = 0;
  Damage damage{};
  friend auto operator<=>(const Mutation&, const Mutation&) = default;
};

std::ostream& operator<<(std::ostream& out, const Mutation& mutation);

}  // namespace tilesieve::hw::sim
