#include "attention/sm90/forward.cuh"

#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream) {
  with_shape<kForwardShapes>(problem.size, [&]<ForwardShape kShape> {
    if (problem.dtype == DType::kFloat16) {
      launch_forward<Forward<Float16, kShape>>(problem, plan, workspace, stream);
    } else {
      launch_forward<Forward<BFloat16, kShape>>(problem, plan, workspace, stream);
    }
  });
}

}  // namespace tilesieve::attn::sm90
