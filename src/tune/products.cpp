#include "tune/products.hpp"

#include "core/buffer.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "gemm/api/scales.hpp"
#include "tune/cache.hpp"
#include "tune/tuner.hpp"

namespace tilesieve::tune {
namespace {

// The case as a call would state it, so that it meets the same checks and gets the same key. No
// memory is behind the tensors.
gemm::Product check_case(const fp8::TuningCase& c) {
  for (const auto& [name, value] :
       {std::pair{"m", c.m}, {"n", c.n}, {"k", c.k}, {"batch", c.batch}}) {
    if (value < 1 || value > gemm::kMaxLength) {
      fail_value(name, " must be from 1 to ", gemm::kMaxLength, ", got ", value);
    }
  }
  if (static_cast<double>(c.batch) * (c.m + c.k) * (c.n + c.k) > 0x1p54) {
    fail_value("a batch of ", c.batch, " such products fits in no memory");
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
  const TensorView a = tensor(c.a_dtype, {c.batch, c.m, c.k});
  const TensorView b = tensor(c.b_dtype, {c.batch, c.n, c.k});
  const TensorView out = tensor(c.out_dtype, {c.batch, c.m, c.n});
  const auto blocks = [](std::int64_t length) {
    return ceil_div<std::int64_t>(length, gemm::kStepDepth);
  };
  fp8::Scale scale = 1.0F;
  if (c.scaling == fp8::Scaling::kRow) scale = tensor(DType::kFloat32, {c.n, 1});
  if (c.scaling == fp8::Scaling::kBlock)
    scale = tensor(DType::kFloat32, {blocks(c.n), blocks(c.k)});
  std::optional<TensorView> bias;
  if (c.bias) bias = tensor(DType::kFloat32, {c.n});
  const fp8::MatmulOptions options{.activation = c.activation,
                                   .accumulate = c.accumulate,
                                   .batch_invariant = c.batch_invariant,
                                   .backend = c.backend};
  if (c.gated) {
    return gemm::check_product(
        fp8::GatedMatmulTensors{a, b, b, out, 1.0F, scale, scale, bias, bias}, options,
        gemm::Purpose::kPlan);
  }
  return gemm::check_product(fp8::MatmulTensors{a, b, out, 1.0F, scale, bias}, options,
                             gemm::Purpose::kPlan);
}

}  // namespace

void run(const gemm::Product& product, bool tunes_first, Workspace workspace, Stream stream) {
  if (product.problems.empty()) return;
  gemm::require_workspace(workspace, product.workspace_bytes());
  const DeviceGuard guard(product.device);
  const gemm::Engine& engine = *product.engine;
  const gemm::Problem& problem = product.problems[0];
  Decision decision = decide(engine, problem);
  // The simulator's times say nothing, and a capture must not wait for the device.
  if (tunes_first && decision.source != Source::kEntry && product.backend != Backend::kSim &&
      Queue::of(product.device, stream).capture == 0) {
    tune(engine, problem, product.device, false);
    decision = decide(engine, problem);
  }
  product.run(decision.choice, workspace, stream);
}

}  // namespace tilesieve::tune

namespace tilesieve::fp8 {

std::size_t matmul_workspace(const MatmulTensors& tensors, const MatmulOptions& options) {
  return gemm::check_product(tensors, options, gemm::Purpose::kPlan).workspace_bytes();
}

void matmul(const MatmulTensors& tensors, const MatmulOptions& options, Workspace workspace,
            Stream stream) {
  tune::run(gemm::check_product(tensors, options), options.tune, workspace, stream);
}

std::size_t gated_matmul_workspace(const GatedMatmulTensors& tensors,
                                   const MatmulOptions& options) {
  return gemm::check_product(tensors, options, gemm::Purpose::kPlan).workspace_bytes();
}

void gated_matmul(const GatedMatmulTensors& tensors, const MatmulOptions& options,
                  Workspace workspace, Stream stream) {
  tune::run(gemm::check_product(tensors, options), options.tune, workspace, stream);
}

TuningResult tune(const TuningCase& tuning_case, bool again) {
  const gemm::Product product = tune::check_case(tuning_case);
  const DeviceGuard guard(product.device);
  return tune::tune(*product.engine, product.problems[0], product.device, again);
}

std::int64_t tuning_bucket(std::int64_t m) { return tune::bucket_of(m); }

}  // namespace tilesieve::fp8
