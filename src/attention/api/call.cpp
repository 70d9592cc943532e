#include "attention/api/call.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "attention/api/modifiers.hpp"
#include "attention/quantize/format.hpp"
#include "attention/residual.hpp"
#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/band.hpp"

namespace tilesieve::attn {
namespace {

struct Axes {
  int batch;
  int length;
  int heads;
  int channels;
};

Axes axes_of(const TensorView& view, const char* name, bool packed, int most_channels) {
  require_well_formed(view, name);
  if (view.rank != (packed ? 3 : 4)) {
    fail_value(name, " must have shape ",
               packed ? "[tokens, heads, head_dim]" : "[batch, length, heads, head_dim]", ", got ",
               shape_text(view));
  }
  const auto* last_three = &view.shape[view.rank - 3];
  if (last_three[0] > mask::kMaxLength) {
    mask::checked_length(last_three[0], std::string(name) + "'s length");
  }
  if (last_three[2] > most_channels) {
    fail_value(name, "'s head dim must be at most ", most_channels, ", got ", last_three[2],
               " in shape ", shape_text(view));
  }
  const Axes axes{packed ? 1 : mask::checked_count(view.shape[0], name),
                  static_cast<int>(last_three[0]), mask::checked_count(last_three[1], name),
                  static_cast<int>(last_three[2])};
  // Kernels number their work items in int32.
  if (static_cast<double>(axes.batch) * axes.heads * ceil_div(axes.length, 64) > 0x1p30) {
    fail_value(name, " has shape ", shape_text(view),
               "; at most 2^30 blocks of 64 rows are accepted");
  }
  return axes;
}

void require_like(const TensorView& view, const char* name, const TensorView& model,
                  const char* model_name) {
  require_well_formed(view, name);
  require_device(view, name, model.device, model_name);
  require_dtype(view, name, model.dtype);
  if (view.rank != model.rank ||
      !std::equal(view.shape.begin(), view.shape.begin() + view.rank, model.shape.begin())) {
    fail_value(name, " must have shape ", shape_text(model), ", got ", shape_text(view));
  }
}

void check_results(const Call& call) {
  const auto& [q, k, v, out, lse, residual, max_logit] = call.tensors;
  if (max_logit) {
    require_like(*max_logit, "max_logit",
                 TensorView::contiguous(nullptr, DType::kFloat32, q.device, {call.size.heads}),
                 "q");
  }
  TensorView model = q;
  model.shape[q.rank - 1] = call.size.value_dim;
  require_like(out, "out", model, "q");
  if (residual) {
    model.dtype = DType::kInt8;
    require_like(*residual, "out_residual", model, "q");
    if (!is_contiguous(*residual)) fail_value("out_residual must be contiguous");
  }
  if (!lse) return;
  model.dtype = DType::kFloat32;
  model.rank = q.rank - 1;
  std::swap(model.shape[model.rank - 2], model.shape[model.rank - 1]);
  require_like(*lse, "lse", model, "q");
}

void check_gradients(const Call& call) {
  const auto& [q, k, v, out, lse, residual, max_logit] = call.tensors;
  const AttentionGradients& gradients = *call.gradients;
  if (!lse) fail_value("the backward pass needs the lse of the forward call");
  require_like(gradients.d_out, "d_out", out, "out");
  require_like(gradients.d_q, "d_q", q, "q");
  require_like(gradients.d_k, "d_k", k, "k");
  require_like(gradients.d_v, "d_v", v, "v");
  if (gradients.d_lse) require_like(*gradients.d_lse, "d_lse", *lse, "lse");
  if (gradients.d_sinks) {
    if (!call.options.sinks) fail_value("d_sinks was given, but sinks was not");
    require_like(*gradients.d_sinks, "d_sinks", *call.options.sinks, "sinks");
  }
  if (gradients.d_bias) {
    if (!call.options.bias) fail_value("d_bias was given, but bias was not");
    require_like(*gradients.d_bias, "d_bias", *call.options.bias, "bias");
  }
}

void check_sinks(const TensorView& sinks, const TensorView& q, int heads) {
  require_numbers(sinks, "sinks", q);
  require_shape(sinks, "sinks", {heads});
}

void check_mask(const Mask& mask, const Extents& size, Device device) {
  if (mask.device() != device) {
    fail_value("mask is on ", mask.device(), " but q is on ", device, "; use mask.to(device)");
  }
  if (mask.kv_len() != size.kv_len) {
    fail_value("mask was built for ", mask.kv_len(), " keys, but k has ", size.kv_len);
  }
  if (mask.q_len().value_or(size.q_len) != size.q_len) {
    fail_value("mask was built for ", *mask.q_len(), " rows, but q has ", size.q_len);
  }
  if (mask.batch() != 1 && mask.batch() != size.batch) {
    fail_value("mask has a batch of ", mask.batch(), "; 1 or q's batch of ", size.batch,
               " is accepted");
  }
  if (mask.heads() != 1 && mask.heads() != size.kv_heads && mask.heads() != size.heads) {
    fail_value("mask has ", mask.heads(), " heads; 1, k's ", size.kv_heads, " or q's ", size.heads,
               " are accepted");
  }
}

// Back ends compute in fp32.
constexpr double kLargest = std::numeric_limits<float>::max();
constexpr double kSmallest = std::numeric_limits<float>::min();

bool is_for_gradients(const Call& call) {
  return call.gradients != nullptr || call.tensors.out_residual;
}

void check_precision(const Call& call) {
  const AttentionOptions& options = call.options;
  if (options.precision == Precision::kNative) return;
  const std::string_view name = precision_name(options.precision);
  for (const auto& [option, given] : {std::pair{"bias", options.bias.has_value()},
                                      {"alibi_slopes", options.alibi_slopes.has_value()},
                                      {"dropout", options.dropout != 0},
                                      {"max_logit", call.tensors.max_logit.has_value()},
                                      {"batch_invariant", options.batch_invariant}}) {
    if (given) fail_value(option, " needs precision 'native', got '", name, "'");
  }
  if (is_for_gradients(call)) {
    fail_value("precision '", name, "' is forward only; the backward pass accepts 'native'");
  }
  if (std::max(call.size.head_dim, call.size.value_dim) > eight_bit::kMaxChannels) {
    fail_value("precision '", name, "' accepts head dims up to ", eight_bit::kMaxChannels, ", got ",
               call.size.head_dim, " for q and k and ", call.size.value_dim,
               " for v; 'native' accepts up to ", kMostWideChannels);
  }
}

mask::Offsets row_offsets(const Call& call) {
  return {call.sequences->cu_seqlens_q, "cu_seqlens_q", call.size.q_len};
}

mask::Offsets key_offsets(const Call& call) {
  const auto& [for_q, for_k] = *call.sequences;
  if (for_k) return {*for_k, "cu_seqlens_k", call.size.kv_len};
  return {for_q, "cu_seqlens_q, which stands for cu_seqlens_k,", call.size.kv_len};
}

}  // namespace

float checked_scale(std::optional<double> scale, int head_dim) {
  if (!scale) return static_cast<float>(1 / std::sqrt(std::max(head_dim, 1)));
  if (!(std::abs(*scale) <= kLargest)) fail_value("scale must be finite in fp32, got ", *scale);
  return std::abs(*scale) < kSmallest ? 0 : static_cast<float>(*scale);
}

float checked_softcap(std::optional<double> softcap) {
  if (softcap && (std::isnan(*softcap) || *softcap < kSmallest || *softcap > kLargest)) {
    fail_value("softcap must be None, or finite and positive in fp32, got ", *softcap);
  }
  return static_cast<float>(softcap.value_or(0));
}

void require_numbers(const TensorView& view, const char* name, const TensorView& q) {
  require_well_formed(view, name);
  require_device(view, name, q.device, "q");
  if (view.dtype != DType::kFloat32 && view.dtype != q.dtype) {
    fail_type(name, " must be float32 or have q's dtype (", q.dtype, "), got ", view.dtype);
  }
}

Extents check_inputs(const TensorView& q, const TensorView& k, const TensorView& v, bool packed) {
  const Axes rows = axes_of(q, "q", packed, kMostLatentChannels);
  const Axes keys = axes_of(k, "k", packed, kMostLatentChannels);
  const Axes values = axes_of(v, "v", packed, kMostWideChannels);
  if (q.dtype != DType::kBFloat16 && q.dtype != DType::kFloat16 && q.dtype != DType::kFloat32) {
    fail_type("q must be bfloat16 or float16, or float32 on the cpu back end, got ", q.dtype);
  }
  if (k.dtype != q.dtype || v.dtype != q.dtype) {
    fail_type("q, k and v must have one dtype, got ", q.dtype, ", ", k.dtype, " and ", v.dtype);
  }
  require_device(k, "k", q.device, "q");
  require_device(v, "v", q.device, "q");
  if (keys.batch != rows.batch || keys.channels != rows.channels) {
    fail_value("q and k must have the same ", keys.batch != rows.batch ? "batch size" : "head dim",
               ", got shapes ", shape_text(q), " and ", shape_text(k));
  }
  if (values.batch != keys.batch || values.length != keys.length || values.heads != keys.heads) {
    fail_value("k and v must have the same batch size, length and heads, got shapes ",
               shape_text(k), " and ", shape_text(v));
  }
  if (rows.heads != 0 && (keys.heads == 0 || rows.heads % keys.heads != 0)) {
    fail_value("q's ", rows.heads, " heads must be a multiple of k's ", keys.heads,
               " heads; the shapes, with heads second to last, are ", shape_text(q), " and ",
               shape_text(k));
  }
  return {rows.batch, rows.length,   keys.length,    rows.heads,
          keys.heads, rows.channels, values.channels};
}

Call check_call(const Arguments& arguments) {
  const AttentionOptions& options = arguments.options;
  const TensorView& q = arguments.tensors.q;
  const bool packed = arguments.sequences != nullptr;
  Call call{arguments, check_inputs(q, arguments.tensors.k, arguments.tensors.v, packed)};
  check_precision(call);
  if (call.size.head_dim > kMostWideChannels && is_for_gradients(call)) {
    fail_value("q's head dim must be at most ", kMostWideChannels, " for gradients, got ",
               call.size.head_dim, "; up to ", kMostLatentChannels, " is forward only");
  }
  check_results(call);
  if (options.sinks) check_sinks(*options.sinks, q, call.size.heads);
  if (call.gradients != nullptr) check_gradients(call);
  call.scale = checked_scale(options.scale, call.size.head_dim);
  call.softcap = checked_softcap(options.softcap);
  call.reach = mask::reach_of(options.window, options.causal);
  if (packed) {
    if (options.mask) fail_value("attention_varlen takes no mask: the offsets are its mask");
    require_device(call.sequences->cu_seqlens_q, "cu_seqlens_q", q.device, "q");
    // With one set of offsets, the band is the same in all sequences. Kernels apply that fastest.
    call.has_one_band = !call.sequences->cu_seqlens_k && call.size.q_len == call.size.kv_len;
    call.packing = mask::sequences(row_offsets(call), key_offsets(call),
                                   call.has_one_band ? mask::Reach{} : call.reach);
  } else if (options.mask) {
    check_mask(*options.mask, call.size, q.device);
  }
  check_modifiers(call);
  call.backend = choose_backend(
      options.backend, q.device,
      {q.dtype == DType::kFloat32 ? "it takes bfloat16 or float16, and q is float32" : ""});
  if (call.backend == Backend::kSim) {
    const Extents& size = call.size;
    require_simulable(
        1.0 * size.batch * size.heads * ceil_div(size.q_len, 128) * ceil_div(size.kv_len, 128),
        "batch x heads x rows x keys");
  }
  return call;
}

void check_memory(const Call& call) {
  const auto& [q, k, v, out, lse, residual, max_logit] = call.tensors;
  require_readable(q, "q");
  require_readable(k, "k");
  require_readable(v, "v");
  if (call.options.sinks) require_readable(*call.options.sinks, "sinks");
  const auto require_result = call.gradients == nullptr ? require_writable : require_readable;
  require_result(out, "out");
  if (lse) require_result(*lse, "lse");
  if (residual) require_result(*residual, "out_residual");
  if (max_logit) require_result(*max_logit, "max_logit");
  check_modifier_memory(call);
  if (residual && reinterpret_cast<std::uintptr_t>(residual->data) % kResidualAlignment != 0) {
    fail_value("out_residual must start at a multiple of ", kResidualAlignment, " bytes");
  }
  if (const AttentionGradients* gradients = call.gradients) {
    require_readable(gradients->d_out, "d_out");
    require_writable(gradients->d_q, "d_q");
    require_writable(gradients->d_k, "d_k");
    require_writable(gradients->d_v, "d_v");
    if (gradients->d_lse) require_readable(*gradients->d_lse, "d_lse");
    if (gradients->d_sinks) require_writable(*gradients->d_sinks, "d_sinks");
    if (gradients->d_bias) require_writable(*gradients->d_bias, "d_bias");
  }
  if (call.packing) mask::require_good_offsets(row_offsets(call), key_offsets(call));
  if (is_gpu(q.device)) raise_late_errors();
}

mask::OffsetsCheck offsets_check(const Call& call) {
  return mask::offsets_check(row_offsets(call), key_offsets(call));
}

}  // namespace tilesieve::attn
