#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_wide_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                       Stream stream) {
  with_element(problem.forward.dtype, [&]<class Element>(Element) {
    sm80::launch_backward<Element, kWideBackwardShape>(problem, plan, workspace, stream);
  });
}

}  // namespace tilesieve::attn::sm90
