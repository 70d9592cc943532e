#include "attention/api/execution.hpp"

#include <algorithm>
#include <cmath>

#include "attention/api/bad_values.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "mask/band.hpp"
#include "mask/state.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve::attn {
namespace {

double distance(mask::TileShape tile, mask::TileShape wanted) {
  const auto apart = [](double side, double wish) {
    return wish == 0 ? 0 : std::abs(std::log(side / wish));
  };
  return apart(tile.rows, wanted.rows) + apart(tile.keys, wanted.keys);
}

void choose_nearest_tile(const Engine& engine, mask::TileShape wanted, ForwardProblem& problem) {
  ForwardProblem other = problem;
  other.suits_tall_tiles = !problem.suits_tall_tiles;
  if (distance(engine.forward_tile(other), wanted) <
      distance(engine.forward_tile(problem), wanted)) {
    problem = other;
  }
}

}  // namespace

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
  if (!has_rows()) {
    if (call.gradients != nullptr) clear_gradients();
    return;
  }
  lay_out_forward_tensors();
  if (call.gradients == nullptr) {
    if (call.wanted_tile.rows > 0) choose_nearest_tile(engine, call.wanted_tile, problem_.forward);
    outline_.tile = engine.forward_tile(problem_.forward);
    engine_workspace_ = staging_.reserve(engine.forward_workspace(problem_.forward));
  } else {
    lay_out_gradients();
    outline_.tile = engine.backward_tile(problem_);
    engine_workspace_ = staging_.reserve(engine.backward_workspace(problem_));
  }
  lay_out_plan();
}

bool Execution::has_rows() const {
  return call_.size.batch > 0 && call_.size.q_len > 0 && call_.size.heads > 0;
}

void Execution::clear_gradients() {
  staging_.clear(call_.gradients->d_k);
  staging_.clear(call_.gradients->d_v);
  if (call_.gradients->d_sinks) staging_.clear(*call_.gradients->d_sinks);
}

// Zeros pad the channels to the engine's alignment, and to at least one. A call without keys gets
// one key, which its band hides: the engine then treats sinks and their gradient as it always does.
void Execution::lay_out_forward_tensors() {
  const auto& [q, k, v, out, lse, residual] = call_.tensors;
  const Requirements needs = ops_.engine.requirements();
  const int multiple = std::max(needs.alignment / size_of(q.dtype), 1);
  ForwardProblem& problem = problem_.forward;
  problem = {q.dtype, call_.size, call_.scale, call_.softcap};
  problem.precision = call_.options.precision;
  constexpr int kManyRows = 1536;
  problem.suits_tall_tiles = call_.size.q_len >= kManyRows && !call_.options.mask &&
                             !call_.packing && call_.reach.left >= kManyRows;
  Extents& size = problem.size;
  size.kv_len = std::max(size.kv_len, 1);
  size.head_dim = round_up(std::max(size.head_dim, 1), multiple);
  size.value_dim = round_up(std::max(size.value_dim, 1), multiple);

  const bool forward = call_.gradients == nullptr;
  Role q_role = Role::kInput;
  if (forward && needs.positive_forward_scale && call_.scale <= 0) {
    q_role = call_.scale == 0 ? Role::kZeroedInput : Role::kNegatedInput;
    problem.scale = call_.scale == 0 ? 1 : -call_.scale;
  }
  const Role result = forward ? Role::kOutput : Role::kInput;
  problem.q = staging_.operand(q, q_role, size.q_len, size.head_dim);
  problem.k = staging_.operand(k, Role::kInput, size.kv_len, size.head_dim);
  problem.v = staging_.operand(v, Role::kInput, size.kv_len, size.value_dim);
  problem.out = staging_.operand(out, result, size.q_len, size.value_dim);
  problem.sinks = staging_.floats(call_.options.sinks, Role::kInput);
  problem.lse = staging_.floats(lse, result);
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
}

void Execution::lay_out_plan() {
  const Extents& size = problem_.forward.size;
  outline_.q_len = size.q_len;
  outline_.kv_len = size.kv_len;
  if (call_.size.kv_len == 0) {
    outline_.band = mask::kEmptyBand;
  } else if (call_.packing) {
    packed_rows_ =
        static_cast<mask::HiddenRows*>(staging_.reserve(sizeof(mask::HiddenRows) * size.kv_len));
    outline_.hidden = packed_rows_;
    packed_plan_ = staging_.reserve(mask::plan_bytes(outline_));
  } else {
    outline_.band = mask::band_of(call_.reach, size.q_len, size.kv_len);
  }
}

void Execution::run(Stream stream) const {
  const DeviceGuard guard(call_.tensors.q.device);
  for (const Transfer& copy : staging_.copies_in()) ops_.transfer(copy, stream);
  if (has_rows()) run_with_plan(stream);
  for (const Transfer& copy : staging_.copies_out()) ops_.transfer(copy, stream);
  spoil_results_if_bad(call_, stream);
}

void Execution::run_with_plan(Stream stream) const {
  const std::optional<Mask>& mask = call_.options.mask;
  if (call_.size.kv_len == 0 || !(mask || call_.packing)) {
    run_engine(outline_, stream);
  } else if (call_.packing) {
    ops_.masks.fill(*call_.packing, {packed_rows_, 1, 1, outline_.kv_len}, nullptr, stream);
    run_engine(ops_.masks.plan(outline_, packed_plan_, stream), stream);
  } else {
    const mask::PlanInUse planned =
        mask::State::of(*mask).plan(outline_, ops_.masks, Queue::of(mask->device(), stream));
    run_engine(planned.plan, stream);
  }
}

void Execution::run_engine(const mask::Plan& plan, Stream stream) const {
  if (call_.gradients == nullptr) {
    ops_.engine.forward(problem_.forward, plan, engine_workspace_, stream);
  } else {
    ops_.engine.backward(problem_, plan, engine_workspace_, stream);
  }
}

}  // namespace tilesieve::attn
