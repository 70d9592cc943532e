#include "attention/sm90/backward/kernel.cuh"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_modified_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                           Stream stream) {
  with_shape<kModifiedBackwardShapes>(problem.forward.size, [&]<BackwardShape kShape> {
    with_element(problem.forward.dtype, [&]<class Element>(Element) {
      launch_backward<Element, kShape>(problem, plan, workspace, stream);
    });
  });
}

}  // namespace tilesieve::attn::sm90
