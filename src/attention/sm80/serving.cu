#include <array>
#include <cstddef>

#include "attention/sm80/paged_source.cuh"
#include "attention/sm80/variants.cuh"

namespace tilesieve::attn {
namespace sm80 {
namespace {

// The key tile stays that of training, which a token's bits depend on. With one slab a warp,
// decoding wastes fewer rows, and the registers hold one more block's copies in flight.
constexpr ForwardShape paged(ForwardShape shape, int blocks) {
  shape.slabs = 1;
  shape.blocks = blocks;
  return shape;
}

constexpr std::array kPagedShapes{paged(kForwardShapes[0], 3), paged(kForwardShapes[1], 3),
                                  paged(kForwardShapes[3], 2)};
static_assert(kForwardShapes[2].keys == kForwardShapes[3].keys);

PagedLayout layout_of(const PagedProblem& problem, void* workspace) {
  return with_shape<kPagedShapes>(problem.forward.size, [&]<ForwardShape kShape> {
    return PagedLayout(problem, {kShape.rows(), kShape.keys}, kShape.blocks * kNominalBlocks,
                       workspace);
  });
}

std::size_t workspace_bytes(const PagedProblem& problem) {
  return layout_of(problem, nullptr).bytes;
}

void attend(const PagedProblem& problem, void* workspace, Stream stream) {
  with_shape<kPagedShapes>(problem.forward.size, [&]<ForwardShape kShape> {
    const auto launch = problem.forward.dtype == DType::kFloat16
                            ? launch_paged_kernel<Float16, kShape>
                            : launch_paged_kernel<BFloat16, kShape>;
    launch(problem, layout_of(problem, workspace), stream);
  });
}

}  // namespace
}  // namespace sm80

const ServingOps& sm80_serving() {
  static constexpr ServingOps kOps{sm80::workspace_bytes, sm80::attend, append_on_gpu,
                                   merge_on_gpu};
  return kOps;
}

}  // namespace tilesieve::attn
