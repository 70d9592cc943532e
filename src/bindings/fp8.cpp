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

// Gated if there is an `up`. Unless it explains, returns whether there are warnings to take.
ffi::Any multiply(ffi::TensorView a, ffi::TensorView b, const OptionalTensor& up,
                  ffi::AnyView scale_a, ffi::AnyView scale_b, ffi::AnyView scale_up,
                  const OptionalTensor& bias, const OptionalTensor& bias_up, ffi::AnyView out_scale,
                  const ffi::String& activation, bool fast, bool batch_invariant,
                  const ffi::String& backend, ffi::TensorView out, int action,
                  const ffi::Optional<ffi::String>& variant) {
  fp8::MatmulOptions options{.activation = member_named<fp8::Activation>(activation),
                             .accumulate = accumulate_of(fast),
                             .batch_invariant = batch_invariant,
                             .backend = backend_from_name(text_of(backend))};
  if (out_scale != nullptr) options.out_scale = scale_of(out_scale, "out_scale");
  const gemm::Product product =
      up.has_value() ? gemm::check_product(
                           fp8::GatedMatmulTensors{
                               view_of(a, "a"), view_of(b, "gate"), *view_of(up, "up"),
                               view_of(out, "out"), scale_of(scale_a, "scale_a"),
                               scale_of(scale_b, "scale_gate"), scale_of(scale_up, "scale_up"),
                               view_of(bias, "bias_gate"), view_of(bias_up, "bias_up")},
                           options)
                     : gemm::check_product(
                           fp8::MatmulTensors{view_of(a, "a"), view_of(b, "b"), view_of(out, "out"),
                                              scale_of(scale_a, "scale_a"),
                                              scale_of(scale_b, "scale_b"), view_of(bias, "bias")},
                           options);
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
                               const ffi::String& backend, bool again) {
  const fp8::TuningResult result =
      fp8::tune({m, n, k, batch, device_of(device, "device"), dtype_of(a, "a"), dtype_of(b, "b"),
                 dtype_of(out, "out"), member_named<fp8::Scaling>(scaling), bias, gated,
                 member_named<fp8::Activation>(activation), accumulate_of(fast), batch_invariant,
                 backend_from_name(text_of(backend))},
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
TILESIEVE_EXPORT(fp8_quantize, quantize)
TILESIEVE_EXPORT(fp8_tune, tune_case)
TILESIEVE_EXPORT(fp8_bucket, fp8::tuning_bucket)
TILESIEVE_EXPORT(fp8_cache_path, cache_path)
TILESIEVE_EXPORT(fp8_take_warnings, take_warnings)

}  // namespace tilesieve::bindings
