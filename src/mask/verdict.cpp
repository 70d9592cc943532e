#include "mask/verdict.hpp"

#include "core/device.hpp"
#include "core/errors.hpp"

namespace tilesieve::mask {

void inherit_verdict(const State& a, const State& b, State& made, const Queue& queue) {
  if (!a.has_verdict() && !b.has_verdict() && !made.has_verdict()) return;
  [[maybe_unused]] const VerdictInUse first = a.read_verdict(queue);
  [[maybe_unused]] const VerdictInUse second = b.read_verdict(queue);
  [[maybe_unused]] const VerdictInUse to = made.write_verdict(queue);
  if constexpr (kHasCuda) {
    join_verdicts_on_gpu(first.address, second.address, to.address, queue.stream);
  }
}

void require_good_verdict(const State& state, const Queue& queue) {
  if (!state.has_verdict()) return;
  int bad = 0;
  copy_bytes(&bad, state.read_verdict(queue).address, sizeof(bad), queue);
  if (bad == 0) return;
  raise_late_errors();
  fail_value("the mask was built from bad cu_seqlens or nodes, as an earlier error said");
}

}  // namespace tilesieve::mask
