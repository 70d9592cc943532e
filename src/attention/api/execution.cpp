#include "attention/api/execution.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/api/bad_values.hpp"
#include "attention/api/modifiers.hpp"
#include "attention/api/varlen_decoding.hpp"
#include "attention/quantize/room.hpp"
#include "attention/residual.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "mask/band.hpp"
#include "mask/state.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve::attn {

Execution::Execution(const Call& call, void* workspace)
    : call_(call),
      ops_(ops_of(call.backend)),
      staging_(workspace, ops_.engine.requirements().alignment) {
  const Engine& engine = ops_.engine;
  if (call.options.precision != Precision::kNative && engine.requirements().native_precision) {
    fail_value("backend '", backend_name(call.backend), "' accepts precision 'native', got '",
               precision_name(call.options.precision),
               "'; the 8-bit modes need a Hopper GPU or the CPU");
  }
  if (call.size.is_wide() && !engine.requirements().wide_heads) {
    fail_value("backend '", backend_name(call.backend), "' accepts head dims up to ",
               kMostUsualChannels, ", got ", call.size.head_dim, " for q and k and ",
               call.size.value_dim, " for v; wider heads need a Hopper GPU or the CPU");
  }
  if (!has_rows()) {
    fill_results_without_rows();
    return;
  }
  lay_out_forward_tensors();
  if (auto step = as_decoding_step(call, problem_.forward, engine)) {
    if (call.gradients == nullptr) {
      forward_.workspace = staging_.reserve(ops_.serving.workspace(decoding_step_.emplace(*step)));
      return;
    }
    problem_.forward.residual = nullptr;  // it has written none
  }
  if (!call.options.mask && problem_.forward.masking.form == Masking::kIntervals) {
    const int slices = key_origin() == mask::KeyOrigin::kNextSlice ? 2 : 1;
    own_rows_ = static_cast<mask::HiddenRows*>(
        staging_.reserve(sizeof(mask::HiddenRows) * slices * call.size.kv_len));
  }
  if (call.gradients == nullptr) {
    forward_problem_ = problem_.forward;
  } else {
    lay_out_gradients();
    backward_ = lay_out_pass(engine.backward_tiling(problem_), engine.backward_workspace(problem_));
    if (engine.requirements().reads_residual && problem_.forward.residual == nullptr)
      lay_out_repeat();
  }
  if (forward_problem_) {
    mask::Tiling tiling = engine.forward_tiling(*forward_problem_);
    tiling.origin = key_origin();
    forward_ = lay_out_pass(tiling, engine.forward_workspace(*forward_problem_));
  }
}

mask::KeyOrigin Execution::key_origin() const {
  const Extents& size = call_.size;
  const std::int64_t most_earlier_keys = size.kv_len - (call_.has_one_band ? size.q_len : 1);
  // Under a mask, a document may have more keys than rows even if the call has not.
  const bool hides_first_keys =
      call_.reach.left < (call_.options.mask ? size.kv_len - 1 : most_earlier_keys);
  if (!call_.options.batch_invariant || !hides_first_keys) return mask::KeyOrigin::kFirstSeen;
  return call_.has_one_band ? mask::KeyOrigin::kWithoutBand : mask::KeyOrigin::kNextSlice;
}

Masking Execution::masking() const {
  if (call_.size.kv_len == 0) return {.band = mask::kEmptyBand};
  Masking masking{.has_window = call_.reach.left != mask::Reach::kOpen,
                  .is_causal = call_.reach.right == 0};
  if (call_.has_one_band)
    masking.band = mask::band_of(call_.reach, call_.size.q_len, call_.size.kv_len);
  if (const std::optional<Mask>& mask = call_.options.mask) {
    masking.form = mask->has_bitmaps() ? Masking::kCells : Masking::kIntervals;
    masking.per_query_head = mask->heads() > call_.size.kv_heads;
    masking.is_causal |= mask::State::of(*mask).form().causal;
    masking.scattered = mask::State::of(*mask).is_scattered();
  } else if (call_.packing) {
    masking.form = Masking::kIntervals;
    // Only a window of one key cuts sequences further.
    if (call_.reach.left > 0 || call_.reach.right > 0)
      masking.sequences = std::max(call_.packing->count, 1);
  } else if (key_origin() != mask::KeyOrigin::kFirstSeen) {
    masking.form = Masking::kIntervals;  // that hide nothing
  }
  return masking;
}

bool Execution::has_rows() const {
  return call_.size.batch > 0 && call_.size.q_len > 0 && call_.size.heads > 0;
}

void Execution::fill_results_without_rows() {
  if (const AttentionGradients* gradients = call_.gradients) {
    staging_.fill(gradients->d_k, 0);
    staging_.fill(gradients->d_v, 0);
    if (gradients->d_sinks) staging_.fill(*gradients->d_sinks, 0);
    if (gradients->d_bias) staging_.fill(*gradients->d_bias, 0);
  } else if (call_.tensors.max_logit) {
    staging_.fill(*call_.tensors.max_logit, -INFINITY);
  }
}

// Zeros pad the channels to the engine's alignment, and to at least one. A call without keys gets
// one key, which its band hides: the engine then treats sinks and their gradient as it always does.
void Execution::lay_out_forward_tensors() {
  const auto& [q, k, v, out, lse, residual, max_logit] = call_.tensors;
  const Requirements needs = ops_.engine.requirements();
  const int multiple = std::max(needs.alignment / size_of(q.dtype), 1);
  ForwardProblem& problem = problem_.forward;
  problem = {q.dtype, call_.size, call_.scale, call_.softcap};
  problem.precision = call_.options.precision;
  problem.masking = masking();
  problem.modifiers = lay_out_modifiers(call_, staging_);
  problem.batch_invariant = call_.options.batch_invariant;
  Extents& size = problem.size;
  size.kv_len = std::max(size.kv_len, 1);
  size.head_dim = round_up(std::max(size.head_dim, 1), multiple);
  size.value_dim = round_up(std::max(size.value_dim, 1), multiple);

  const bool forward = call_.gradients == nullptr;
  const Role result = forward ? Role::kOutput : Role::kInput;
  problem.q = forward ? queries_for_forward(problem)
                      : staging_.operand(q, Role::kInput, size.q_len, size.head_dim);
  problem.k = staging_.operand(k, Role::kInput, size.kv_len, size.head_dim);
  problem.v = staging_.operand(v, Role::kInput, size.kv_len, size.value_dim);
  problem.out = staging_.operand(out, result, size.q_len, size.value_dim);
  problem.sinks = staging_.floats(call_.options.sinks, Role::kInput);
  problem.lse = staging_.floats(lse, result);
  if (forward && max_logit) {
    problem.max_logit = staging_.floats(max_logit, Role::kOutput);
    problem.row_maxima =
        static_cast<float*>(staging_.reserve(sizeof(float) * size.batch * size.heads * size.q_len));
  }
  const int channels = call_.size.value_dim;
  if (residual && channels > 0 && channels % kResidualAlignment == 0 &&
      q.dtype != DType::kFloat32) {
    problem.residual = static_cast<std::uint8_t*>(residual->data);
  }
}

// May move the scale's sign into q.
Operand Execution::queries_for_forward(ForwardProblem& problem) {
  Role role = Role::kInput;
  if (ops_.engine.requirements().positive_forward_scale && call_.scale <= 0) {
    role = call_.scale == 0 ? Role::kZeroedInput : Role::kNegatedInput;
    problem.scale = call_.scale == 0 ? 1 : -call_.scale;
  }
  return staging_.operand(call_.tensors.q, role, problem.size.q_len, problem.size.head_dim);
}

// The forward pass again, for a residual and the `out` that it refines.
void Execution::lay_out_repeat() {
  ForwardProblem& repeat = forward_problem_.emplace(problem_.forward);
  const Extents& size = repeat.size;
  const std::int64_t row = std::int64_t{size.heads} * size.value_dim;
  const std::int64_t elements = row * size.q_len * size.batch;
  if (call_.scale <= 0) repeat.q = queries_for_forward(repeat);
  repeat.out = {staging_.reserve(elements * size_of(repeat.dtype)), row * size.q_len, row,
                size.value_dim};
  problem_.forward.out = repeat.out;
  repeat.lse = nullptr;
  repeat.residual = problem_.forward.residual =
      static_cast<std::uint8_t*>(staging_.reserve(elements));
}

void Execution::lay_out_gradients() {
  const AttentionGradients& gradients = *call_.gradients;
  const Extents& size = problem_.forward.size;
  problem_.d_out = staging_.operand(gradients.d_out, Role::kInput, size.q_len, size.value_dim);
  problem_.d_q = staging_.operand(gradients.d_q, Role::kOutput, size.q_len, size.head_dim);
  problem_.d_k = staging_.operand(gradients.d_k, Role::kOutput, size.kv_len, size.head_dim);
  problem_.d_v = staging_.operand(gradients.d_v, Role::kOutput, size.kv_len, size.value_dim);
  problem_.d_lse = staging_.floats(gradients.d_lse, Role::kInput);
  problem_.d_sinks = staging_.floats(gradients.d_sinks, Role::kOutput);
  if (!gradients.d_bias) return;
  if (call_.size.kv_len > 0) {
    problem_.d_bias = strided(*gradients.d_bias);
  } else {
    staging_.fill(*gradients.d_bias, 0);
  }
}

Execution::Pass Execution::lay_out_pass(const mask::Tiling& tiling, std::size_t workspace_bytes) {
  const Extents& size = problem_.forward.size;
  Pass pass{{.q_len = size.q_len,
             .kv_len = size.kv_len,
             .tiling = tiling,
             .band = problem_.forward.masking.band,
             .kv_heads = size.kv_heads},
            staging_.reserve(workspace_bytes)};
  pass.outline.most_sequences = problem_.forward.precision == Precision::kNative
                                    ? problem_.forward.masking.sequences.value_or(mask::kFar)
                                    : eight_bit::Room::of(problem_.forward).sequences;
  if (own_rows_ != nullptr) {
    pass.outline.hidden = own_rows_;
    pass.plan_storage = staging_.reserve(mask::plan_bytes(pass.outline));
  }
  return pass;
}

template <class Run>
void Execution::with_plan(const Pass& pass, Stream stream, Run run) const {
  const std::optional<Mask>& mask = call_.options.mask;
  if (problem_.forward.masking.form == Masking::kBand) {
    run(pass.outline);
  } else if (own_rows_ != nullptr) {
    run(ops_.masks.plan(pass.outline, pass.plan_storage, stream));
  } else {
    run(mask::State::of(*mask)
            .plan(pass.outline, ops_.masks, Queue::of(mask->device(), stream))
            .plan);
  }
}

void Execution::fill_own_rows(Stream stream) const {
  const int keys = call_.size.kv_len;
  const auto fill = [&](const mask::Rule& rule, int slice) {
    ops_.masks.fill(rule, {own_rows_ + slice * keys, 1, 1, keys}, nullptr, stream);
  };
  if (!call_.packing) return fill(mask::rule::OffsetBand{}, 0);
  fill(*call_.packing, 0);
  if (key_origin() != mask::KeyOrigin::kNextSlice) return;
  mask::rule::Sequences whole = *call_.packing;
  whole.reach = {};
  fill(whole, 1);
}

void Execution::run(Stream stream) const {
  const DeviceGuard guard(call_.tensors.q.device);
  for (const Transfer& copy : staging_.copies_in()) ops_.transfer(copy, stream);
  if (own_rows_ != nullptr) fill_own_rows(stream);
  if (decoding_step_) ops_.serving.attend(*decoding_step_, forward_.workspace, stream);
  if (forward_problem_) {
    with_plan(forward_, stream, [&](const mask::Plan& plan) {
      ops_.engine.forward(*forward_problem_, plan, forward_.workspace, stream);
    });
  }
  if (has_rows() && call_.gradients != nullptr) {
    with_plan(backward_, stream, [&](const mask::Plan& plan) {
      ops_.engine.backward(problem_, plan, backward_.workspace, stream);
    });
  }
  for (const Transfer& copy : staging_.copies_out()) ops_.transfer(copy, stream);
  spoil_results_if_bad(call_, stream);
}

}  // namespace tilesieve::attn
