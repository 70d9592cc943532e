// The forward kernel in the inputs' own precision. Two files each compile one half of its variants.
#pragma once

#include "attention/sm90/forward/kernel.cuh"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {

template <bool kKeepsResidual>
void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream) {
  with_forward_shape(problem, [&]<ForwardShape kShape> {
    with_element(problem.dtype, [&]<class Element>(Element) {
      launch_forward<Forward<Element, with_residual(kShape, kKeepsResidual)>>(problem, plan,
                                                                              workspace, stream);
    });
  });
}

}  // namespace tilesieve::attn::sm90
