// A copy spoils its target at once, and lands as late as it may: in its thread's wait. So a missing
// wait or barrier also gives wrong numbers when nothing looks for races.
#include "hw/sim/seam/async_copy.hpp"

#include <cstring>

#include "hw/sim/accessor.hpp"

namespace tilesieve::hw {

using namespace sim;

void copy_async(SharedAddress to, const void* from, bool exists, Site site) {
  constexpr int kBytes = CopyGroups::kCopyBytes;
  Thread& thread = this_thread();
  if (thread.machine->session().options().count_banks) {
    thread.warp->banks.record(site, SharedOp::kAsyncCopy, kBytes, thread.lane(), to.offset);
  }
  std::byte* target =
      Accessor::of_async_copy(thread, Effect::kWrite, site).shared(to.offset, kBytes, kBytes);
  CopyGroups& copies = *thread.copies;
  CopyGroups::Copy copy{copies.committed + 1, site, target, {}};
  if (exists) {
    Accessor::of_async_copy(thread, Effect::kRead, site).global(from, kBytes, kBytes);
    std::memcpy(copy.bytes.data(), from, kBytes);
  }
  std::memset(copy.to, kPoison, kBytes);
  copies.in_flight.push_back(copy);
}

void commit_copies(Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipCopyCommit, site)) return;
  // Groups before a thread's first copy are empty and older than any other: they need no count.
  if (thread.copies) ++thread.copies->committed;
}

void sim::await_copies(int pending, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kLeaveCopyPending, site)) ++pending;
  if (!thread.copies) return;
  CopyGroups& copies = *thread.copies;
  const Epoch landed = copies.committed - pending;
  for (; !copies.in_flight.empty() && copies.in_flight.front().group <= landed;
       copies.in_flight.pop_front()) {
    const CopyGroups::Copy& copy = copies.in_flight.front();
    if (copy.to != nullptr) std::memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
  }
  thread.view.known.raise({copies.agent, landed});
}

}  // namespace tilesieve::hw
