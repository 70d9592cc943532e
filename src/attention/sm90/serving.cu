#include <array>
#include <cstddef>
#include <cstdint>

#include "attention/sm90/forward/paged_kernel.cuh"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn {
namespace sm90 {
namespace {

// The key tile stays that of training, which a token's bits depend on.
constexpr ForwardShape paged(ForwardShape shape) {
  shape.keeps_residual = false;
  shape.options = 0;
  shape.bit_stages = 1;
  // The loaders need more registers than wide queries would leave them.
  shape.queries_in_registers = shape.head_dim <= 128;
  shape.support_registers = ForwardShape{}.support_registers;
  shape.held_slices = min_of(shape.held_slices, 6);
  return shape;
}

// For decoding, whose rows one warpgroup holds. The other one's warps load, and its share of the
// shared memory keeps more bytes in flight.
constexpr ForwardShape narrow(ForwardShape shape, int key_stages) {
  shape = paged(shape);
  shape.math_groups = 1;
  shape.speculates = false;
  shape.key_stages = key_stages;
  shape.sent_panels = 1;
  shape.support_registers = 128;
  return shape;
}

constexpr std::array kPagedShapes{paged(kForwardShapes[0]), paged(kForwardShapes[3]),
                                  paged(kForwardShapes[4]), paged(kForwardShapes[5]),
                                  paged(wide_shape(kMostLatentChannels))};

// For latent attention, whose values are the first channels of its keys.
constexpr ForwardShape kLatentShape = [] {
  ForwardShape shape = kPagedShapes.back();
  shape.values_in_keys = true;
  shape.key_stages = 3;
  shape.held_slices = wide_shape(kMostLatentChannels).held_slices;
  shape.support_registers = 40;
  return shape;
}();

// For a share of its heads. The room that their queries spare is a fourth stage, which doubles the
// bytes in flight.
constexpr ForwardShape kNarrowLatentShape = [] {
  ForwardShape shape = kPagedShapes.back();
  shape.values_in_keys = shape.half_rows = true;
  shape.key_stages = 4;
  return shape;
}();

constexpr std::array kNarrowShapes{narrow(kForwardShapes[0], 4), narrow(kForwardShapes[3], 3)};

// A chunk among many decoding requests still gets the tiles that suit it.
bool suits_narrow_tiles(const PagedProblem& problem) {
  const Extents& size = problem.forward.size;
  return max_of(size.head_dim, size.value_dim) <= kNarrowShapes.back().head_dim &&
         has_few_rows(size, problem.requests.count,
                      kWarpgroupRows / (problem.requests.offsets.is_given() ? 2 : 1));
}

// Only if each slab has queries of its own are those past a half tile empty.
bool suits_half_rows(const PagedProblem& problem) {
  return has_few_rows(problem.forward.size, problem.requests.count, kNarrowLatentShape.rows()) &&
         mask::HeadPacking::of(problem.forward.size.group_size()).spread == 1;
}

template <class Visit>
auto with_paged_shape(const PagedProblem& problem, Visit visit) {
  const Extents& size = problem.forward.size;
  if (size.is_wide() && problem.values.lies_in(problem.keys)) {
    return suits_half_rows(problem) ? visit.template operator()<kNarrowLatentShape>()
                                    : visit.template operator()<kLatentShape>();
  }
  return suits_narrow_tiles(problem) ? with_shape<kNarrowShapes>(size, visit)
                                     : with_shape<kPagedShapes>(size, visit);
}

PagedLayout layout_of(const PagedProblem& problem, void* workspace) {
  return with_paged_shape(problem, [&]<ForwardShape kShape> {
    return PagedLayout(problem, {kShape.rows(), kShape.keys}, kNominalBlocks, workspace,
                       problem.forward.batch_invariant ? segment_tiles_for(kShape.keys) : 0,
                       running_sums_bytes(kShape));
  });
}

std::size_t workspace_bytes(const PagedProblem& problem) {
  return layout_of(problem, nullptr).bytes;
}

void attend(const PagedProblem& problem, void* workspace, Stream stream) {
  const PagedLayout layout = layout_of(problem, workspace);
  with_paged_shape(problem, [&]<ForwardShape kShape> {
    with_element(problem.forward.dtype, [&]<class Element>(Element) {
      launch_paged_kernel<PagedForward<Element, kShape>>(problem, layout, stream);
    });
  });
}

}  // namespace
}  // namespace sm90

const ServingOps& sm90_serving() {
  static constexpr ServingOps kOps{sm90::workspace_bytes, sm90::attend, append_on_gpu,
                                   merge_on_gpu};
  return kOps;
}

}  // namespace tilesieve::attn
