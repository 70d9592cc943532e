#include "attention/sm90/backward.cuh"

#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream) {
  with_shape<kBackwardShapes>(problem.forward.size, [&]<BackwardShape kShape> {
    if (problem.forward.dtype == DType::kFloat16) {
      launch_backward<Backward<Float16, kShape>>(problem, plan, workspace, stream);
    } else {
      launch_backward<Backward<BFloat16, kShape>>(problem, plan, workspace, stream);
    }
  });
}

}  // namespace tilesieve::attn::sm90
