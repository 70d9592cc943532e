// Attention. Every call ends in the same arguments, which are the fields of Python's `Options`.
#include "tilesieve/attention.hpp"

#include <tvm/ffi/container/array.h>

#include "attention/api/call.hpp"
#include "attention/api/execution.hpp"
#include "bindings/mask_object.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve::bindings {
namespace {

using Tensor = ffi::TensorView;

struct Settings {
  AttentionOptions options;
  std::optional<PackedSequences> sequences;

  [[nodiscard]] attn::Call check(const AttentionTensors& tensors,
                                 const AttentionGradients* gradients = nullptr) const {
    return attn::check_call({tensors, options, gradients, sequences ? &*sequences : nullptr});
  }
};

Settings settings_of(const OptionalTensor& sinks, const ffi::Optional<MaskRef>& mask,
                     const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                     bool causal, const OptionalInteger& left, const OptionalInteger& right,
                     const ffi::Optional<double>& scale, const ffi::Optional<double>& softcap,
                     bool deterministic, const ffi::String& backend, const ffi::String& precision) {
  Settings settings{{.causal = causal,
                     .window = window_of(left, right),
                     .scale = plain(scale),
                     .softcap = plain(softcap),
                     .sinks = view_of(sinks, "sinks"),
                     .deterministic = deterministic,
                     .backend = backend_from_name(text_of(backend)),
                     .precision = precision_from_name(text_of(precision))}};
  if (mask.has_value()) settings.options.mask = (*mask)->mask;
  if (cu_seqlens_q.has_value()) {
    settings.sequences = {view_of(*cu_seqlens_q, "cu_seqlens_q"),
                          view_of(cu_seqlens_k, "cu_seqlens_k")};
  }
  return settings;
}

void run(const attn::Call& call) {
  attn::check_memory(call);
  const Device device = call.tensors.q.device;
  const Scratch scratch(attn::Execution(call, nullptr).workspace_bytes(), device);
  attn::Execution(call, scratch.workspace().data).run(current_stream(device));
}

AttentionTensors tensors_of(Tensor q, Tensor k, Tensor v, Tensor out, const OptionalTensor& lse) {
  return {view_of(q, "q"), view_of(k, "k"), view_of(v, "v"), view_of(out, "out"),
          view_of(lse, "lse")};
}

attn::Call wanting(mask::TileShape tile, attn::Call call) {
  call.wanted_tile = tile;
  return call;
}

// Spells out settings_of's parameters once for all the exports.
template <auto kSettingsOf>
struct Exports;

template <class... Rest, Settings (*kSettingsOf)(Rest...)>
struct Exports<kSettingsOf> {
  static void forward(Tensor q, Tensor k, Tensor v, Tensor out, const OptionalTensor& lse,
                      Rest... rest) {
    run(kSettingsOf(rest...).check(tensors_of(q, k, v, out, lse)));
  }

  static void backward(Tensor q, Tensor k, Tensor v, Tensor out, const OptionalTensor& lse,
                       Tensor d_out, const OptionalTensor& d_lse, Tensor d_q, Tensor d_k,
                       Tensor d_v, const OptionalTensor& d_sinks, Rest... rest) {
    const AttentionGradients gradients{view_of(d_out, "d_out"), view_of(d_q, "d_q"),
                                       view_of(d_k, "d_k"),     view_of(d_v, "d_v"),
                                       view_of(d_lse, "d_lse"), view_of(d_sinks, "d_sinks")};
    run(kSettingsOf(rest...).check(tensors_of(q, k, v, out, lse), &gradients));
  }

  // These two take the compiled tile that is nearest to `rows` by `keys`.
  static void forward_near(int rows, int keys, Tensor q, Tensor k, Tensor v, Tensor out,
                           const OptionalTensor& lse, Rest... rest) {
    run(wanting({rows, keys}, kSettingsOf(rest...).check(tensors_of(q, k, v, out, lse))));
  }

  static ffi::Array<int> forward_tile(int rows, int keys, Tensor q, Tensor k, Tensor v, Tensor out,
                                      Rest... rest) {
    const auto settings = kSettingsOf(rest...);
    const attn::Call call = wanting({rows, keys}, settings.check(tensors_of(q, k, v, out, {})));
    const mask::TileShape tile = attn::Execution(call, nullptr).tile();
    return {tile.rows, tile.keys};
  }
};

void check_inputs(Tensor q, Tensor k, Tensor v, bool packed) {
  const TensorView query = view_of(q, "q");
  const TensorView key = view_of(k, "k");
  attn::check_inputs(query, key, view_of(v, "v"), packed);
}

}  // namespace

TILESIEVE_EXPORT(attention_check_inputs, check_inputs)
TILESIEVE_EXPORT(attention_forward, Exports<settings_of>::forward)
TILESIEVE_EXPORT(attention_backward, Exports<settings_of>::backward)
TILESIEVE_EXPORT(attention_forward_near, Exports<settings_of>::forward_near)
TILESIEVE_EXPORT(attention_forward_tile, Exports<settings_of>::forward_tile)

}  // namespace tilesieve::bindings
