#include "tune/products.hpp"

#include <atomic>
#include <optional>

#include "core/buffer.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "gemm/api/scales.hpp"
#include "tune/cache.hpp"
#include "tune/tuner.hpp"

namespace tilesieve::tune {
namespace {

using Weights = gemm::ProductTensors::Weights;

// The case as a call would state it, so that it meets the same checks and gets the same key. No
// memory is behind the tensors.
gemm::Product check_case(const fp8::TuningCase& c) {
  for (const auto& [name, value] :
       {std::pair{"m", c.m}, {"n", c.n}, {"k", c.k}, {"batch", c.batch}}) {
    if (value < 1 || value > gemm::kMaxLength) {
      fail_value(name, " must be from 1 to ", gemm::kMaxLength, ", got ", value);
    }
  }
  if (c.experts < 0 || c.experts > gemm::kMaxExperts) {
    fail_value("experts must be from 0, for a dense product, to ", gemm::kMaxExperts, ", got ",
               c.experts);
  }
  const bool grouped = c.experts > 0;
  if (grouped && c.batch != 1) fail_value("batch must be 1 beside experts, got ", c.batch);
  const std::int64_t matrices = grouped ? c.experts : c.batch;
  if (static_cast<double>(matrices) * (c.m + c.k) * (c.n + c.k) > 0x1p54) {
    fail_value("a batch of ", matrices, " such products fits in no memory");
  }
  if (gemm::name_of(c.scaling) == "group") {
    fail_value("scaling must be 'tensor', 'row' or 'block', as the weights' is; got 'group'");
  }
  if (c.backend == Backend::kSim) {
    fail_value("backend 'sim' cannot be tuned: its times say nothing about speed");
  }
  static constexpr float kNowhere = 0;  // a null bias would count as none
  const auto tensor = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(&kNowhere, dtype, c.device, shape);
  };
  const auto rows = [&](DType dtype, std::int64_t columns) {
    return grouped ? tensor(dtype, {c.m, columns}) : tensor(dtype, {c.batch, c.m, columns});
  };
  const auto blocks = [](std::int64_t length) {
    return ceil_div<std::int64_t>(length, gemm::kStepDepth);
  };
  Weights b{tensor(c.b_dtype, {matrices, c.n, c.k}), 1.0F};
  if (c.scaling == fp8::Scaling::kRow) b.scale = tensor(DType::kFloat32, {matrices, c.n, 1});
  if (c.scaling == fp8::Scaling::kBlock) {
    b.scale = tensor(DType::kFloat32, {matrices, blocks(c.n), blocks(c.k)});
  }
  if (c.bias) {
    b.bias = grouped ? tensor(DType::kFloat32, {c.experts, c.n}) : tensor(DType::kFloat32, {c.n});
  }
  gemm::ProductTensors tensors{
      .a = rows(c.a_dtype, c.k), .scale_a = 1.0F, .b = b, .out = rows(c.out_dtype, c.n)};
  if (c.gated) tensors.up = b;
  if (grouped) tensors.offsets = tensor(DType::kInt32, {c.experts});
  const fp8::MatmulOptions options{.activation = c.activation,
                                   .accumulate = c.accumulate,
                                   .batch_invariant = c.batch_invariant,
                                   .backend = c.backend};
  return gemm::check_product(tensors, options, gemm::Purpose::kPlan);
}

gemm::ProductTensors general(const fp8::MatmulTensors& t) {
  return {.a = t.a, .scale_a = t.scale_a, .b = {t.b, t.scale_b, t.bias}, .out = t.out};
}

gemm::ProductTensors general(const fp8::GatedMatmulTensors& t) {
  return {t.a,
          t.scale_a,
          {t.gate, t.scale_gate, t.bias_gate},
          Weights{t.up, t.scale_up, t.bias_up},
          std::nullopt,
          t.out};
}

gemm::ProductTensors general(const fp8::GroupedMatmulTensors& t) {
  return {t.a, t.scale_a, {t.b, t.scale_b, t.bias}, std::nullopt, t.offsets, t.out};
}

gemm::ProductTensors general(const fp8::GroupedGatedMatmulTensors& t) {
  return {t.a,
          t.scale_a,
          {t.gate, t.scale_gate, t.bias_gate},
          Weights{t.up, t.scale_up, t.bias_up},
          t.offsets,
          t.out};
}

gemm::Choice choose(const gemm::Product& product, bool tunes_first, Stream stream) {
  const gemm::Engine& engine = *product.engine;
  const gemm::Problem& problem = product.problems[0];
  const Decision decision = decide(engine, problem);
  // The simulator's times say nothing, and a capture must not wait for the device.
  if (!tunes_first || decision.source == Source::kEntry || product.backend == Backend::kSim ||
      Queue::of(product.device, stream).capture != 0) {
    return decision.choice;
  }
  tune(engine, problem, product.device, false);
  return decide(engine, problem).choice;
}

// All the rows of `x`, if they are evenly spaced.
std::optional<gemm::Matrix> as_one_matrix(const TensorView& x) {
  gemm::Matrix matrix{.data = x.data, .dtype = x.dtype, .column_stride = x.strides[x.rank - 1]};
  std::int64_t rows = 1;
  for (int axis = x.rank - 2; axis >= 0; rows *= x.shape[axis--]) {
    if (x.shape[axis] == 1) continue;
    if (rows == 1) matrix.row_stride = x.strides[axis];
    if (x.strides[axis] != rows * matrix.row_stride) return std::nullopt;
  }
  return matrix;
}

// Never zero, and unlike anything that scratch memory is likely to hold.
std::uint64_t fresh_value() {
  static std::atomic<std::uint64_t> next = 0x9E3779B97F4A7C15;
  return next++;
}

template <class Tensors>
std::size_t workspace_for(const Tensors& tensors, const fp8::MatmulOptions& options) {
  return gemm::check_product(general(tensors), options, gemm::Purpose::kPlan).workspace_bytes();
}

template <class Tensors>
void multiply(const Tensors& tensors, const fp8::MatmulOptions& options, Workspace workspace,
              Stream stream) {
  run(gemm::check_product(general(tensors), options), options.tune, workspace, stream);
}

}  // namespace

void run(const gemm::Product& product, bool tunes_first, Workspace workspace, Stream stream) {
  if (product.problems.empty()) return;
  gemm::require_workspace(workspace, product.workspace_bytes());
  const DeviceGuard guard(product.device);
  product.run(choose(product, tunes_first, stream), workspace, stream);
}

void run_layer(gemm::Product product, const fp8::QuantizeTensors& tensors,
               const fp8::QuantizeOptions& options, std::uint64_t* word, bool tunes_first,
               Workspace workspace, Stream stream) {
  if (product.problems.empty()) return;
  gemm::require_workspace(workspace, product.workspace_bytes());
  const DeviceGuard guard(product.device);
  gemm::Choice choice = choose(product, tunes_first, stream);
  gemm::Problem& problem = product.problems[0];
  gemm::Numbers& scale = problem.a.factors.row_scale;
  const std::optional<gemm::Matrix> x = as_one_matrix(tensors.x);
  const bool has_one_scale = scale.data != nullptr && scale.row_stride == 0;
  const bool is_simple =
      x && product.problems.size() == 1 && (!options.scale_is_given || has_one_scale);
  if (const auto in_kernel =
          is_simple ? product.engine->quantizing(problem, choice, *x) : std::nullopt) {
    require_readable(tensors.x, "x");
    problem.x = *x;
    if (!options.scale_is_given) scale = gemm::kOnes;
    choice = *in_kernel;
  } else {
    if (product.problems.size() == 1 && product.engine->heeds_all_clear(problem, choice)) {
      problem.all_clear = {word, fresh_value()};
    }
    gemm::quantize_for_product(tensors, options, {}, problem.all_clear, stream);
    choice.schedule.warms_up = true;  // the quantizer leaves the time for it
  }
  product.run(choice, workspace, stream);
}

}  // namespace tilesieve::tune

namespace tilesieve::fp8 {

std::size_t matmul_workspace(const MatmulTensors& tensors, const MatmulOptions& options) {
  return tune::workspace_for(tensors, options);
}

void matmul(const MatmulTensors& tensors, const MatmulOptions& options, Workspace workspace,
            Stream stream) {
  tune::multiply(tensors, options, workspace, stream);
}

std::size_t gated_matmul_workspace(const GatedMatmulTensors& tensors,
                                   const MatmulOptions& options) {
  return tune::workspace_for(tensors, options);
}

void gated_matmul(const GatedMatmulTensors& tensors, const MatmulOptions& options,
                  Workspace workspace, Stream stream) {
  tune::multiply(tensors, options, workspace, stream);
}

std::size_t grouped_matmul_workspace(const GroupedMatmulTensors& tensors,
                                     const MatmulOptions& options) {
  return tune::workspace_for(tensors, options);
}

void grouped_matmul(const GroupedMatmulTensors& tensors, const MatmulOptions& options,
                    Workspace workspace, Stream stream) {
  tune::multiply(tensors, options, workspace, stream);
}

std::size_t grouped_gated_matmul_workspace(const GroupedGatedMatmulTensors& tensors,
                                           const MatmulOptions& options) {
  return tune::workspace_for(tensors, options);
}

void grouped_gated_matmul(const GroupedGatedMatmulTensors& tensors, const MatmulOptions& options,
                          Workspace workspace, Stream stream) {
  tune::multiply(tensors, options, workspace, stream);
}

TuningResult tune(const TuningCase& tuning_case, bool again) {
  const gemm::Product product = tune::check_case(tuning_case);
  const DeviceGuard guard(product.device);
  return tune::tune(*product.engine, product.problems[0], product.device, again);
}

std::int64_t tuning_bucket(std::int64_t m, bool grouped) { return tune::bucket_of(m, grouped); }

}  // namespace tilesieve::fp8
