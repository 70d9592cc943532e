// Threads only note their wgmmas; the warpgroup executes them once, when it commits. They count as
// in flight, reading shared memory and holding registers, until a wait has covered them.
#include "hw/sim/seam/wgmma.hpp"

#include <algorithm>

#include "hw/sim/layout.hpp"
#include "hw/sim/machine.hpp"
#include "hw/sim/tensor_core.hpp"

namespace tilesieve::hw {

using namespace sim;

RegisterGuard& RegisterGuard::operator=(const RegisterGuard& source) {
  if (this == &source) return *this;
  RegisterGuard(source).touch({nullptr, 0});
  touch(source.last_use_);
  return *this;
}

void RegisterGuard::first_touch(Site site) {
  Thread& thread = this_thread();
  if (!thread.view.follows({thread.warp->tensor_core, group_})) {
    const int newer = thread.warp->warpgroup->committed - group_;
    fail(Hazard::kRegistersInFlight, thread, site,
         text("touches registers that the wgmma at ", last_use_,
              " may still use\n  fix:    ", newer < 0 ? "wgmma_commit and " : "", "wgmma_wait<",
              std::max(newer, 0), "> before this"));
  }
  fences_ = &thread.wgmma_fences;
  fences_at_touch_ = thread.wgmma_fences;
  group_ = 0;
  last_use_ = site;
}

void RegisterGuard::lend(Site site) {
  Thread& thread = this_thread();
  if (thread.wgmma_fences == 0 || (fences_ != nullptr && *fences_ == fences_at_touch_)) {
    fail(Hazard::kMissingFence, thread, site,
         text("starts a wgmma with no wgmma_fence since ",
              fences_ != nullptr ? text("its registers were touched at ", last_use_)
                                 : "the kernel began"));
  }
  fences_ = nullptr;
  group_ = thread.warp->warpgroup->committed + 1;
  last_use_ = site;
}

void sim::issue_wgmma(void* d, int columns, const MatrixOperand& a, const MatrixOperand& b,
                      bool accumulate, Site site) {
  Thread& thread = this_thread();
  if (((a.descriptor | b.descriptor) & ~Descriptor::kKnownBits) != 0) {
    fail(Hazard::kMisuse, thread, site, "sets reserved bits or the base offset of a descriptor");
  }
  PendingWgmma& wgmma =
      thread.wgmmas.emplace_back(PendingWgmma{d, columns, a, b, {}, accumulate, site});
  if (a.fragment != nullptr) std::copy_n(a.fragment, wgmma.fragment.size(), wgmma.fragment.begin());
  if (thread.lane() == 0) thread.warp->wgmma_views.push_back(thread.view);
}

void wgmma_fence(Site site) {
  Thread& thread = this_thread();
  if (!suffers(thread, Damage::kSkipWgmmaFence, site)) ++thread.wgmma_fences;
}

void wgmma_commit(Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kSkipWgmmaCommit, site)) return;
  Warpgroup& warpgroup = *thread.warp->warpgroup;
  meet(thread, warpgroup.meeting, "wgmma_commit", site, thread, [&](auto member) {
    execute_wgmmas(&member(0), ++warpgroup.committed);
    thread.machine->start(*thread.block, [&warpgroup] {
      ++warpgroup.finished;
      wake(warpgroup.waiting);
    });
  });
}

void sim::wait_wgmma(int pending, Site site) {
  Thread& thread = this_thread();
  if (suffers(thread, Damage::kLeaveWgmmaPending, site)) ++pending;
  Warpgroup& warpgroup = *thread.warp->warpgroup;
  const int wanted = warpgroup.committed - pending;
  while (warpgroup.finished < wanted) {
    thread.machine->sleep(thread, warpgroup.waiting, {"wgmma_wait", site});
  }
  thread.view.known.raise({thread.warp->tensor_core, wanted});
}

}  // namespace tilesieve::hw
