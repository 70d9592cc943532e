#include "attention/api/bad_values.hpp"

#include "attention/api/call.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/views.hpp"
#include "mask/state.hpp"

namespace tilesieve::attn {
namespace {

[[maybe_unused]] Results results_of(const Call& call) {
  Results results{};
  if (const AttentionGradients* gradients = call.gradients) {
    results.add(gradients->d_q);
    results.add(gradients->d_k);
    results.add(gradients->d_v);
    if (gradients->d_sinks) results.add(*gradients->d_sinks);
    if (gradients->d_bias) results.add(*gradients->d_bias);
  } else {
    results.add(call.tensors.out);
    if (call.tensors.lse) results.add(*call.tensors.lse);
    if (call.tensors.max_logit) results.add(*call.tensors.max_logit);
  }
  return results;
}

}  // namespace

void Results::add(const TensorView& view) {
  Tensor& tensor = tensors[count++];
  tensor = {view.data, element_count(view), size_of(view.dtype), view.rank};
  for (int axis = 0; axis < view.rank; ++axis) {
    tensor.shape[axis] = view.shape[axis];
    tensor.strides[axis] = view.strides[axis];
  }
}

void spoil_results_if_bad([[maybe_unused]] const Call& call, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    const Device device = call.tensors.q.device;
    const std::optional<Mask>& mask = call.options.mask;
    if (call.sequences != nullptr && is_gpu(device)) {
      spoil_on_gpu(offsets_check(call), results_of(call), stream);
    } else if (mask && mask::State::of(*mask).has_verdict()) {
      const auto verdict = mask::State::of(*mask).read_verdict(Queue::of(device, stream));
      spoil_on_gpu(verdict.address, results_of(call), stream);
    }
  }
}

}  // namespace tilesieve::attn
