#include "attention/sm80/variants.cuh"

namespace tilesieve::attn::sm80 {

void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream) {
  with_backward_shape(problem.forward, [&]<BackwardShape kShape> {
    const auto launch = problem.forward.dtype == DType::kFloat16
                            ? launch_backward<Float16, kShape>
                            : launch_backward<BFloat16, kShape>;
    launch(problem, plan, workspace, stream);
  });
}

}  // namespace tilesieve::attn::sm80
