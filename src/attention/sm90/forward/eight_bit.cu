// The 8-bit modes on Hopper: the forward kernel with other products, after the quantizing kernels.
#include <cstddef>

#include "attention/sm90/forward/fp8_output.cuh"
#include "attention/sm90/forward/int8_scores.cuh"
#include "attention/sm90/forward/kernel.cuh"
#include "attention/sm90/variants.cuh"

namespace tilesieve::attn::sm90 {
namespace {

// The workspace holds the ticket counter, then the quantized operands.
template <class Element, ForwardShape kShape, template <class, ForwardShape> class OutputOf>
void launch_eight_bit(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                      Stream stream) {
  const auto quantized =
      eight_bit::Quantized::in(static_cast<std::byte*>(workspace) + kTicketBytes, problem);
  eight_bit::quantize(problem, plan, quantized, stream);
  launch_forward<Forward<Element, kShape, Int8Scores, OutputOf>>(problem, plan, workspace, stream,
                                                                 quantized);
}

// A 16-bit PV is long enough to hide the whole softmax. Its weights take twice the registers.
constexpr ForwardShape for_native_output(ForwardShape shape) {
  shape.early_keys = shape.keys;
  shape.support_registers = 40;
  return shape;
}

}  // namespace

void run_eight_bit(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                   Stream stream) {
  with_shape<kEightBitShapes>(problem.size, [&]<ForwardShape kShape> {
    with_element(problem.dtype, [&]<class Element>(Element) {
      if (problem.precision == Precision::kInt8Fp8) {
        launch_eight_bit<Element, kShape, Fp8Output>(problem, plan, workspace, stream);
      } else {
        launch_eight_bit<Element, for_native_output(kShape), NativeOutput>(problem, plan, workspace,
                                                                           stream);
      }
    });
  });
}

}  // namespace tilesieve::attn::sm90
