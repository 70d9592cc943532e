#include "attention/sm90/forward/kernel.cuh"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

void run_modified_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                          Stream stream) {
  with_modified_shape(problem, [&]<ForwardShape kShape> {
    with_element(problem.dtype, [&]<class Element>(Element) {
      launch_forward<Forward<Element, kShape>>(problem, plan, workspace, stream);
    });
  });
}

}  // namespace tilesieve::attn::sm90
