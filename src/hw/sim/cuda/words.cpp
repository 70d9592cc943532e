#include "hw/sim/cuda/words.hpp"

#include "hw/sim/cuda/api.hpp"
#include "hw/sim/fault.hpp"
#include "hw/sim/source_line.hpp"

namespace tilesieve::hw::sim::cuda {
namespace {

std::string coordinates(Extent3 extent, int rank) {
  const auto [x, y, z] = extent.index_of(rank);
  if (extent.z > 1) return text('(', x, ", ", y, ", ", z, ')');
  return extent.y > 1 ? text('(', x, ", ", y, ')') : text(x);
}

// The threads of a block mostly commit alike, so the second's own groups tell what to wait for.
std::string advice_after_copy(const Access& copy, const Thread& thread) {
  const Epoch group = copy.finished.epoch;
  if (!thread.copies || thread.view.follows({thread.copies->agent, group})) {
    return "__syncthreads() after the wait for the first, before the second";
  }
  const int newer = thread.copies->committed - group;
  return text(newer < 0 ? "__pipeline_commit(), " : "", "__pipeline_wait_prior(", max_of(newer, 0),
              ") and __syncthreads() before the second");
}

}  // namespace

std::string thread_name(const CudaShape& shape, int block, int thread) {
  return text("thread ", coordinates(shape.block, thread), " of block ",
              coordinates(shape.grid, block));
}

std::string advice(const Access& first, const Access& second, const Thread& thread) {
  const FencedClocks* fenced = thread.plain.fenced.get();
  const auto [agent, epoch] = first.finished;
  if (fenced != nullptr &&
      max_of(fenced->from_block.at(agent), fenced->from_device.at(agent)) >= epoch) {
    return "__threadfence() after the signal is seen, before the second";
  }
  const bool one_line = on_one_line(first.site, second.site);
  const bool both_write = first.effect != Effect::kRead && second.effect != Effect::kRead;
  const std::string atomic = "if several threads update this value, use an atomic\n  or:     ";
  if (first.block != second.block) {
    if (one_line) return atomic + "give each block a place of its own";
    return "blocks run in no fixed order: make the second in a later kernel\n  or:     "
           "__threadfence() after the first, then signal with an atomic that the second waits for";
  }
  if (first.path == Path::kAsyncCopy) return advice_after_copy(first, thread);
  if (one_line && both_write) return atomic + "give each thread a place of its own";
  const bool one_warp = first.thread / kWarpSize == second.thread / kWarpSize;
  return text(one_line ? atomic : "", "__syncthreads() between the two",
              one_warp ? ", or __syncwarp() if no other warp takes part" : "");
}

}  // namespace tilesieve::hw::sim::cuda
