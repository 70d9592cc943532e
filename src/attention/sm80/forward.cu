#include "attention/sm80/variants.cuh"

namespace tilesieve::attn::sm80 {

void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream) {
  with_forward_shape(problem, [&]<ForwardShape kShape> {
    const auto launch = problem.dtype == DType::kFloat16 ? launch_forward<Float16, kShape>
                                                         : launch_forward<BFloat16, kShape>;
    launch(problem, plan, workspace, stream);
  });
}

}  // namespace tilesieve::attn::sm80
