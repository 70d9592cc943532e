#include "gemm/api/product.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/late_errors.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "gemm/api/routing.hpp"
#include "gemm/api/scales.hpp"
#include "gemm/axes.hpp"

namespace tilesieve::gemm {
namespace {

struct Weights {
  Named values;
  const fp8::Scale& scale;
  std::string_view scale_name;
  const std::optional<TensorView>& bias;
  std::string_view bias_name;
};

struct Arguments {
  Named a;
  const fp8::Scale& scale_a;
  Weights b;
  std::optional<Weights> up;
  const std::optional<TensorView>& offsets;
  Named out;
};

// The tensors that leading axes step through. The weights' come first.
enum Walked : std::size_t { kB, kScaleB, kUp, kScaleUp, kA, kScaleA, kOut, kWalkedCount };

bool has_leading_axes_of(const TensorView& view, const TensorView& a) {
  return view.rank == a.rank &&
         std::equal(a.shape.begin(), a.shape.begin() + a.rank - 2, view.shape.begin());
}

void check_weights(const Weights& weights, Named a, bool grouped) {
  const auto& [view, name] = weights.values;
  require_matrices(weights.values);
  require_float8(weights.values);
  require_device(view, name, a.view.device, a.name);
  if (grouped) {
    require_experts(weights.values, a);
  } else if (weights.values.columns() != a.columns() ||
             (view.rank > 2 && !has_leading_axes_of(view, a.view))) {
    fail_value(name, " has shape ", shape_text(view), " and a has shape ", shape_text(a.view), "; ",
               name, " must be [N, ", a.columns(), "], as a linear layer's weight is",
               a.view.rank > 2 ? ", or have a's batch axes in front of that" : "");
  }
  if (!weights.bias) return;
  require_numbers({*weights.bias, weights.bias_name}, a);
  if (grouped) {
    require_shape(*weights.bias, weights.bias_name, {view.shape[0], weights.values.rows()});
  } else {
    require_shape(*weights.bias, weights.bias_name, {weights.values.rows()});
  }
}

void check_tensors(const Arguments& arguments) {
  const auto& [a, scale_a, b, up, offsets, out] = arguments;
  require_matrices(a);
  require_float8(a);
  check_weights(b, a, offsets.has_value());
  if (offsets) require_offsets(*offsets, b.values, a);
  if (up) {
    check_weights(*up, a, offsets.has_value());
    require_dtype(up->values.view, "up, like gate,", b.values.view.dtype);
    if (!has_leading_axes_of(up->values.view, b.values.view) ||
        up->values.rows() != b.values.rows()) {
      fail_value("up must have gate's shape, ", shape_text(b.values.view), ", got ",
                 shape_text(up->values.view));
    }
  }
  require_matrices(out);
  require_device(out.view, out.name, a.view.device, a.name);
  if (!is_float8(out.view.dtype) && !is_wide_float(out.view.dtype)) {
    fail_type("out must be bfloat16, float16, float32, float8_e4m3fn or float8_e5m2, got ",
              out.view.dtype);
  }
  if (!has_leading_axes_of(out.view, a.view) || out.rows() != a.rows() ||
      out.columns() != b.values.rows()) {
    TensorView wanted = a.view;
    wanted.shape[wanted.rank - 1] = b.values.rows();
    fail_value("out must have shape ", shape_text(wanted), ", got ", shape_text(out.view));
  }
}

void check_memory(const Arguments& arguments, const fp8::MatmulOptions& options) {
  const auto check_one = [](const Weights& weights) {
    require_readable(weights.values.view, weights.values.name);
    require_memory(weights.scale, weights.scale_name);
    if (weights.bias) require_readable(*weights.bias, weights.bias_name);
  };
  require_readable(arguments.a.view, "a");
  require_memory(arguments.scale_a, "scale_a");
  check_one(arguments.b);
  if (arguments.up) check_one(*arguments.up);
  if (arguments.offsets) require_readable(*arguments.offsets, "offsets");
  require_writable(arguments.out.view, "out");
  if (options.out_scale) require_memory(*options.out_scale, "out_scale");
}

Numbers read_out_scale(const std::optional<fp8::Scale>& scale, Named a, Named out) {
  if (!scale) return kOnes;
  if (!is_float8(out.view.dtype)) {
    fail_value("out_scale is for FP8 output only, but the output is ", out.view.dtype);
  }
  if (const auto* number = std::get_if<float>(&*scale)) {
    if (!std::isnormal(*number)) fail_value("out_scale must be finite and not 0, got ", *number);
    return {.constant = *number};
  }
  const auto& tensor = std::get<TensorView>(*scale);
  require_numbers({tensor, "out_scale"}, a);
  if (element_count(tensor) != 1) {
    fail_value("out_scale must be one value, got shape ", shape_text(tensor));
  }
  return {.data = tensor.data, .dtype = tensor.dtype};
}

ScaleLayout read_weight_scale(const Weights& weights, const ScaleLayout& of_a, bool grouped) {
  const fp8::Scale scale =
      grouped ? with_axes_of_experts(weights.scale, weights.scale_name, weights.values)
              : weights.scale;
  if (of_a.varies_along_k) {
    return read_scale(scale, weights.scale_name, weights.values, {Scaling::kBlock},
                      "; group scales, as in scale_a, go with block scales only");
  }
  return read_scale(scale, weights.scale_name, weights.values,
                    {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
}

Numbers bias_of(const Weights& weights) {
  if (!weights.bias) return {};
  const TensorView& bias = *weights.bias;
  return {.data = bias.data,
          .dtype = bias.dtype,
          .batch_stride = bias.rank > 1 ? bias.strides[0] : 0,
          .row_stride = bias.strides[bias.rank - 1]};
}

Product check(const Arguments& arguments, const fp8::MatmulOptions& options, Purpose purpose) {
  if (purpose == Purpose::kRun && is_gpu(arguments.a.view.device)) raise_late_errors();
  check_tensors(arguments);
  const bool grouped = arguments.offsets.has_value();
  const Named a = arguments.a;
  const Named out = arguments.out;
  const Weights& b = arguments.b;
  const Weights& up = arguments.up ? *arguments.up : b;
  const ScaleLayout scale_a = read_scale(arguments.scale_a, "scale_a", a,
                                         {Scaling::kTensor, Scaling::kRow, Scaling::kGroup});
  const ScaleLayout scale_b = read_weight_scale(b, scale_a, grouped);
  const ScaleLayout scale_up = arguments.up ? read_weight_scale(up, scale_a, grouped) : scale_b;
  const Numbers out_scale = read_out_scale(options.out_scale, a, out);
  if (purpose == Purpose::kRun) check_memory(arguments, options);
  name_of(options.activation);
  const bool fast = options.accumulate == fp8::Accumulate::kFast;
  if (!fast && options.accumulate != fp8::Accumulate::kPrecise) {
    fail_value("accumulate ", static_cast<int>(options.accumulate),
               " is not a member of Accumulate");
  }
  const Backend backend = choose_backend(options.backend, a.view.device, kFp8Needs);
  Product product{&engine_for(backend, a.view.device), backend, a.view.device};
  if (element_count(out.view) == 0) return product;
  const Routing routing =
      grouped && purpose == Purpose::kRun ? read_routing(*arguments.offsets, a.rows()) : Routing{};

  if (backend == Backend::kSim) {
    const auto tiles = [](std::int64_t length) {
      return std::ceil(static_cast<double>(length) / 128);
    };
    require_simulable(
        tiles(element_count(out.view) / out.columns()) * tiles(out.columns()) *
            std::max(tiles(a.columns()), 1.0),
        "a of shape " + shape_text(a.view) + " with N = " + std::to_string(out.columns()));
  }

  using ProductAxis = Axis<kWalkedCount>;
  std::vector<ProductAxis> leading;
  leading.reserve(a.view.rank - 2);
  const bool batched = b.values.view.rank > 2;
  for (int i = 0; i < a.view.rank - 2; ++i) {
    leading.push_back({a.view.shape[i],
                       {batched ? b.values.view.strides[i] : 0, scale_b.leading_strides[i],
                        batched ? up.values.view.strides[i] : 0, scale_up.leading_strides[i],
                        a.view.strides[i], scale_a.leading_strides[i], out.view.strides[i]}});
  }
  const ProductAxis rows{
      a.rows(),
      {0, 0, 0, 0, a.matrix().row_stride, scale_a.numbers.row_stride, out.matrix().row_stride}};
  auto folded = fold_axes(leading, rows, [](const ProductAxis& axis) {
    return std::all_of(axis.strides.begin(), axis.strides.begin() + kA,
                       [](std::int64_t stride) { return stride == 0; });
  });
  if (grouped) {
    folded.batch.absorb({b.values.view.shape[0],
                         {b.values.view.strides[0], scale_b.leading_strides[0],
                          up.values.view.strides[0], scale_up.leading_strides[0]}});
  }

  const bool scaled = scale_b.varies_along_k || scale_up.varies_along_k;
  for (const auto& offsets : folded.launches) {
    const auto placed = [&](auto view, std::size_t walked) {
      view.batch_stride = folded.batch.strides[walked];
      if (walked >= kA) view.row_stride = folded.rows.strides[walked];
      return advanced(view, offsets[walked]);
    };
    const auto operand = [&](Named values, const ScaleLayout& scale, Numbers bias, Walked walked) {
      Operand result{placed(values.matrix(), walked), {.bias = bias}};
      (scale.varies_along_k ? result.factors.step_scale : result.factors.row_scale) =
          placed(scale.numbers, walked + 1);
      return result;
    };
    product.problems.push_back({
        .batch = static_cast<int>(folded.batch.extent),
        .m = static_cast<int>(folded.rows.extent),
        .n = static_cast<int>(out.columns()),
        .k = static_cast<int>(a.columns()),
        .a = operand(a, scale_a, {}, kA),
        .b = operand(b.values, scale_b, bias_of(b), kB),
        .up = operand(up.values, scale_up, bias_of(up), kUp),
        .gated = arguments.up.has_value(),
        .activation = options.activation,
        .out = placed(out.matrix(), kOut),
        .out_scale = out_scale,
        .summation = scaled ? Summation::kScaled : (fast ? Summation::kFast : Summation::kPrecise),
        .batch_invariant = options.batch_invariant,
        .scaling = std::max({scale_a.scaling, scale_b.scaling, scale_up.scaling}),
        .grouped = grouped,
        .routing = routing,
    });
  }
  return product;
}

}  // namespace

std::size_t Product::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const Problem& problem : problems) bytes = std::max(bytes, engine->workspace_bytes(problem));
  return bytes;
}

void Product::run(const Choice& choice, Workspace workspace, Stream stream) const {
  for (const Problem& problem : problems) engine->multiply(problem, choice, workspace.data, stream);
}

Product check_product(const ProductTensors& tensors, const fp8::MatmulOptions& options,
                      Purpose purpose) {
  const auto& [a, scale_a, b, up, offsets, out] = tensors;
  const Weights first = up ? Weights{{b.values, "gate"}, b.scale, "scale_gate", b.bias, "bias_gate"}
                           : Weights{{b.values, "b"}, b.scale, "scale_b", b.bias, "bias"};
  Arguments arguments{{a, "a"}, scale_a, first, std::nullopt, offsets, {out, "out"}};
  if (up) {
    arguments.up.emplace(Weights{{up->values, "up"}, up->scale, "scale_up", up->bias, "bias_up"});
  }
  return check(arguments, options, purpose);
}

void require_workspace(Workspace workspace, std::size_t bytes) {
  if (bytes == 0) return;
  if (workspace.data == nullptr || workspace.bytes < bytes) {
    fail_value("workspace has ", workspace.data == nullptr ? 0 : workspace.bytes,
               " bytes, but this call needs ", bytes);
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data) % 16 != 0) {
    fail_value("workspace must start on a multiple of 16 bytes");
  }
}

std::string_view name_of(Activation activation) {
  static constexpr std::array<std::string_view, 5> kNames{"none", "relu", "gelu", "gelu_tanh",
                                                          "silu"};
  const auto index = static_cast<std::size_t>(activation);
  if (index >= kNames.size()) fail_value("activation ", index, " is not a member of Activation");
  return kNames[index];
}

}  // namespace tilesieve::gemm
