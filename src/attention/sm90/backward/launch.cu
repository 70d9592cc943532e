#include "attention/sm90/backward/kernel.cuh"

#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream) {
  with_plain_backward_shape(problem.forward.size, [&]<BackwardShape kShape> {
    with_element(problem.forward.dtype, [&]<class Element>(Element) {
      launch_backward<Element, kShape>(problem, plan, workspace, stream);
    });
  });
}

}  // namespace tilesieve::attn::sm90
