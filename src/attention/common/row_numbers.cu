// The kernels around a backward kernel that reads RowNumbers. They are compiled once, for all
// cards.
#include "attention/common/bias_kernels.cuh"

namespace tilesieve::attn {
namespace {

BiasParams bias_params(const RowParams& rows) {
  const ScoreScale scale = ScoreScale::invertible(rows.problem.forward);
  return {rows, scale, {rows.problem.forward, scale}};
}

template <class Element>
void prepare(const RowParams& rows, Stream stream) {
  const ForwardProblem& forward = rows.problem.forward;
  prepare_rows<Element, RowNumbers, /*kNextStartsEarly=*/false>(rows, stream);
  if (!forward.modifiers.has_bias()) return;
  using Kernel = RenormalizeKernel<Element>;
  hw::launch<Kernel>(ceil_div(checked_item_count(Kernel::warps(forward.size)), Kernel::kWarps),
                     bias_params(rows), stream);
}

template <class Element>
void sum_bias_gradient(const RowParams& rows, Stream stream) {
  using Kernel = BiasGradientKernel<Element>;
  hw::launch<Kernel>(checked_item_count(Kernel::blocks(rows.problem.d_bias.shape)),
                     bias_params(rows), stream);
}

bool is_float16(const RowParams& rows) { return rows.problem.forward.dtype == DType::kFloat16; }

}  // namespace

void prepare_row_numbers(const RowParams& rows, Stream stream) {
  (is_float16(rows) ? prepare<Float16> : prepare<BFloat16>)(rows, stream);
}

void finish_with_row_numbers(const RowParams& rows, Stream stream) {
  sum_sink_gradients<RowNumbers>(rows, stream);
  if (rows.problem.d_bias.data == nullptr) return;
  (is_float16(rows) ? sum_bias_gradient<Float16> : sum_bias_gradient<BFloat16>)(rows, stream);
}

}  // namespace tilesieve::attn
