// FP8 products, the quantizer and the tuner.
#include "tilesieve/fp8.hpp"

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "bindings/ffi.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "gemm/api/scales.hpp"
#include "tilesieve/fp8_tuning.hpp"
#include "tilesieve/runtime.hpp"
#include "tune/cache.hpp"
#include "tune/products.hpp"

namespace tilesieve::bindings {
namespace {

// Warnings wait here until Python, which holds the GIL and the caller's filters, raises them.
thread_local std::vector<std::string> pending_warnings;

[[maybe_unused]] const bool kHandlerIsSet = [] {
  fp8::set_warning_handler([](const std::string& text) { pending_warnings.push_back(text); });
  return true;
}();

ffi::Array<ffi::String> take_warnings() {
  ffi::Array<ffi::String> warnings;
  for (const std::string& text : std::exchange(pending_warnings, {})) warnings.push_back(text);
  return warnings;
}

fp8::Scale scale_of(ffi::AnyView scale, std::string_view name) {
  if (const auto number = scale.as<double>()) return static_cast<float>(*number);
  return view_of(scale.cast<ffi::TensorView>(), name);
}

// Python has checked the name.
template <class Enum>
Enum member_named(const ffi::String& name) {
  int index = 0;
  while (gemm::name_of(static_cast<Enum>(index)) != text_of(name)) ++index;
  return static_cast<Enum>(index);
}

fp8::Accumulate accumulate_of(bool fast) {
  return fast ? fp8::Accumulate::kFast : fp8::Accumulate::kPrecise;
}

enum class Action : std::uint8_t { kRun, kTuneAndRun, kExplain };

// What would run, why, and the names of all that could.
ffi::Array<ffi::Any> explain(const gemm::Product& product) {
  if (product.problems.empty()) fail_value("the output is empty, so nothing would run");
  const gemm::Engine& engine = *product.engine;
  const auto [choice, source] = tune::decide(engine, product.problems[0]);
  ffi::Array<ffi::String> names;
  for (const gemm::Candidate& candidate : engine.candidates(product.problems[0])) {
    names.push_back(engine.name_of(candidate.choice));
  }
  return {engine.name_of(choice), static_cast<int>(source), names,
          static_cast<std::int64_t>(product.workspace_bytes())};
}

void run_variant(const gemm::Product& product, std::string_view name, Workspace workspace) {
  if (product.problems.empty()) return;
  for (const gemm::Candidate& candidate : product.engine->candidates(product.problems[0])) {
    if (product.engine->name_of(candidate.choice) != name) continue;
    const DeviceGuard guard(product.device);
    return product.run(candidate.choice, workspace, current_stream(product.device));
  }
  fail_value("variant '", name, "' cannot run this product");
}

// A product's tensors, with `a`, its scale and the output left to the caller.
gemm::ProductTensors weights_of(ffi::TensorView b, const OptionalTensor& up, ffi::AnyView scale_b,
                                ffi::AnyView scale_up, const OptionalTensor& bias,
                                const OptionalTensor& bias_up, const OptionalTensor& offsets) {
  const bool gated = up.has_value();
  gemm::ProductTensors tensors{
      .b = {view_of(b, gated ? "gate" : "b"), scale_of(scale_b, gated ? "scale_gate" : "scale_b"),
            view_of(bias, gated ? "bias_gate" : "bias")},
      .offsets = view_of(offsets, "offsets")};
  if (gated) {
    tensors.up = {*view_of(up, "up"), scale_of(scale_up, "scale_up"), view_of(bias_up, "bias_up")};
  }
  return tensors;
}

// Gated if there is an `up`, and grouped if `offsets`. Unless it explains, returns whether there
// are warnings to take.
ffi::Any multiply(ffi::TensorView a, ffi::TensorView b, const OptionalTensor& up,
                  ffi::AnyView scale_a, ffi::AnyView scale_b, ffi::AnyView scale_up,
                  const OptionalTensor& bias, const OptionalTensor& bias_up,
                  const OptionalTensor& offsets, ffi::AnyView out_scale,
                  const ffi::String& activation, bool fast, bool batch_invariant,
                  const ffi::String& backend, ffi::TensorView out, int action,
                  const ffi::Optional<ffi::String>& variant) {
  fp8::MatmulOptions options{.activation = member_named<fp8::Activation>(activation),
                             .accumulate = accumulate_of(fast),
                             .batch_invariant = batch_invariant,
                             .backend = backend_from_name(text_of(backend))};
  if (out_scale != nullptr) options.out_scale = scale_of(out_scale, "out_scale");
  gemm::ProductTensors tensors = weights_of(b, up, scale_b, scale_up, bias, bias_up, offsets);
  tensors.a = view_of(a, "a");
  tensors.scale_a = scale_of(scale_a, "scale_a");
  tensors.out = view_of(out, "out");
  const gemm::Product product = gemm::check_product(tensors, options);
  if (static_cast<Action>(action) == Action::kExplain) return explain(product);
  const Scratch scratch(product.workspace_bytes(), product.device);
  if (variant.has_value()) {
    run_variant(product, text_of(variant.value()), scratch.workspace());
  } else {
    tune::run(product, static_cast<Action>(action) == Action::kTuneAndRun, scratch.workspace(),
              current_stream(product.device));
  }
  return !pending_warnings.empty();
}

// A dense tensor like `x`, with another dtype and last length, and no memory yet.
TensorView dense_like(TensorView x, DType dtype, std::int64_t columns) {
  x.dtype = dtype;
  x.shape[x.rank - 1] = columns;
  std::int64_t stride = 1;
  for (int axis = x.rank - 1; axis >= 0; stride *= x.shape[axis--]) x.strides[axis] = stride;
  return x;
}

// A layer's call: quantizes `x` into scratch memory and multiplies it. On one token, two calls and
// their tensors would cost the host several times what the GPU needs.
bool quantize_and_multiply(ffi::TensorView x, ffi::TensorView b, const OptionalTensor& up,
                           const OptionalTensor& input_scale, ffi::AnyView scale_b,
                           ffi::AnyView scale_up, const OptionalTensor& bias,
                           const OptionalTensor& bias_up, const OptionalTensor& offsets,
                           const ffi::String& activation, bool fast, bool batch_invariant,
                           bool by_group, ffi::TensorView out, bool tunes) {
  const TensorView input = view_of(x, "x");
  gemm::require_matrices({input, "x"});
  const std::int64_t k = input.shape[input.rank - 1];
  TensorView values = dense_like(input, DType::kFloat8E4M3, k);
  TensorView scales = dense_like(input, DType::kFloat32,
                                 by_group ? ceil_div<std::int64_t>(k, gemm::kStepDepth) : 1);
  const std::int64_t value_bytes = round_up<std::int64_t>(element_count(values), 16);
  const std::int64_t scale_bytes =
      round_up<std::int64_t>(sizeof(float) * element_count(scales), 16);
  const Scratch quantized(value_bytes + scale_bytes + sizeof(std::uint64_t), input.device);
  auto* const bytes = static_cast<std::byte*>(quantized.workspace().data);
  values.data = bytes;
  scales.data = bytes + value_bytes;
  auto* const word = reinterpret_cast<std::uint64_t*>(bytes + value_bytes + scale_bytes);

  gemm::ProductTensors tensors = weights_of(b, up, scale_b, scale_up, bias, bias_up, offsets);
  tensors.a = values;
  tensors.scale_a = view_of(input_scale, "input_scale").value_or(scales);
  tensors.out = view_of(out, "out");
  gemm::Product product =
      gemm::check_product(tensors, {.activation = member_named<fp8::Activation>(activation),
                                    .accumulate = accumulate_of(fast),
                                    .batch_invariant = batch_invariant});
  const Scratch scratch(product.workspace_bytes(), product.device);
  tune::run_layer(std::move(product), {input, values, tensors.scale_a},
                  {.scaling = by_group ? fp8::Scaling::kGroup : fp8::Scaling::kRow,
                   .scale_is_given = input_scale.has_value()},
                  word, tunes, scratch.workspace(), current_stream(input.device));
  return !pending_warnings.empty();
}

void quantize(ffi::TensorView x, ffi::TensorView out, ffi::AnyView scale,
              const ffi::String& scaling, bool scale_is_given, const ffi::String& backend) {
  const fp8::QuantizeTensors tensors{view_of(x, "x"), view_of(out, "out"),
                                     scale_of(scale, "scale")};
  const fp8::QuantizeOptions options{member_named<fp8::Scaling>(scaling), scale_is_given,
                                     backend_from_name(text_of(backend))};
  const Scratch scratch(fp8::quantize_workspace(tensors, options), tensors.x.device);
  fp8::quantize(tensors, options, scratch.workspace(), current_stream(tensors.x.device));
}

ffi::Array<ffi::Any> tune_case(std::int64_t m, std::int64_t n, std::int64_t k, std::int64_t batch,
                               DLDevice device, DLDataType a, DLDataType b, DLDataType out,
                               const ffi::String& scaling, bool bias, bool gated,
                               const ffi::String& activation, bool fast, bool batch_invariant,
                               const ffi::String& backend, std::int64_t experts, bool again) {
  const fp8::TuningResult result =
      fp8::tune({m, n, k, batch, device_of(device, "device"), dtype_of(a, "a"), dtype_of(b, "b"),
                 dtype_of(out, "out"), member_named<fp8::Scaling>(scaling), bias, gated,
                 member_named<fp8::Activation>(activation), accumulate_of(fast), batch_invariant,
                 backend_from_name(text_of(backend)), experts},
                again);
  return {result.m,
          result.variant,
          result.microseconds,
          result.default_variant,
          result.default_microseconds,
          result.candidates,
          result.was_cached};
}

ffi::Bytes cache_path() { return fp8::tuning_cache_path(); }

}  // namespace

TILESIEVE_EXPORT(fp8_multiply, multiply)
TILESIEVE_EXPORT(fp8_quantize_and_multiply, quantize_and_multiply)
TILESIEVE_EXPORT(fp8_quantize, quantize)
TILESIEVE_EXPORT(fp8_tune, tune_case)
TILESIEVE_EXPORT(fp8_bucket, fp8::tuning_bucket)
TILESIEVE_EXPORT(fp8_cache_path, cache_path)
TILESIEVE_EXPORT(fp8_take_warnings, take_warnings)

}  // namespace tilesieve::bindings
