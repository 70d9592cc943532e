// Paged attention, append_kv and merge.
#include "tilesieve/serving.hpp"

#include <vector>

#include "bindings/ffi.hpp"
#include "tilesieve/runtime.hpp"

namespace tilesieve::bindings {
namespace {

// Tensors come as views, which cost less than owning them. None is absent.
std::optional<TensorView> optional_view(ffi::AnyView value, std::string_view name) {
  if (value == nullptr) return std::nullopt;
  return view_of(value.cast<ffi::TensorView>(), name);
}

std::optional<CacheScale> scale_of(ffi::AnyView value, std::string_view name) {
  if (const auto number = value.as<double>()) return static_cast<float>(*number);
  return optional_view(value, name);
}

template <class Number>
std::optional<Number> optional_number(ffi::AnyView value) {
  if (value == nullptr) return std::nullopt;
  return value.cast<Number>();
}

PagedCache cache_of(ffi::TensorView k, ffi::TensorView v, ffi::AnyView k_scale,
                    ffi::AnyView v_scale) {
  return {view_of(k, "k_cache"), view_of(v, "v_cache"), scale_of(k_scale, "k_scale"),
          scale_of(v_scale, "v_scale")};
}

void run_paged(ffi::TensorView q, ffi::TensorView k_cache, ffi::TensorView v_cache,
               ffi::TensorView page_table, ffi::TensorView kv_lens, ffi::AnyView cu_seqlens_q,
               ffi::AnyView sinks, ffi::AnyView parents, ffi::AnyView k_scale, ffi::AnyView v_scale,
               bool causal, ffi::AnyView left, ffi::AnyView right, ffi::AnyView scale,
               ffi::AnyView softcap, bool batch_invariant, const ffi::String& backend,
               ffi::TensorView out, ffi::AnyView lse) {
  const PagedTensors tensors{view_of(q, "q"),
                             cache_of(k_cache, v_cache, k_scale, v_scale),
                             view_of(page_table, "page_table"),
                             view_of(kv_lens, "kv_lens"),
                             view_of(out, "out"),
                             optional_view(lse, "lse"),
                             optional_view(cu_seqlens_q, "cu_seqlens_q"),
                             optional_view(parents, "parents")};
  const PagedOptions options{
      causal,
      {optional_number<std::int64_t>(left), optional_number<std::int64_t>(right)},
      optional_number<double>(scale),
      optional_number<double>(softcap),
      optional_view(sinks, "sinks"),
      batch_invariant,
      backend_from_name(text_of(backend))};
  const Device device = tensors.q.device;
  const Scratch scratch(paged_attention_workspace(tensors, options), device);
  paged_attention(tensors, options, scratch.workspace(), current_stream(device));
}

void run_append(ffi::TensorView k, ffi::TensorView v, ffi::TensorView k_cache,
                ffi::TensorView v_cache, ffi::TensorView slots, ffi::AnyView k_scale,
                ffi::AnyView v_scale, const ffi::String& backend) {
  const AppendTensors tensors{view_of(k, "k"), view_of(v, "v"),
                              cache_of(k_cache, v_cache, k_scale, v_scale),
                              view_of(slots, "slots")};
  append_kv(tensors, backend_from_name(text_of(backend)), current_stream(tensors.k.device));
}

// Takes the back end, the merged out and lse, and then those of each part. Tensors inside a
// container would not bring their framework's stream.
ffi::Function merge_function() {
  return ffi::Function::FromPacked([](ffi::PackedArgs values, ffi::Any* /*result*/) {
    try {
      std::vector<AttentionResult> results;
      for (int i = 1; i + 1 < values.size(); i += 2) {
        results.push_back({view_of(values[i].cast<ffi::TensorView>(), "outs"),
                           view_of(values[i + 1].cast<ffi::TensorView>(), "lses")});
      }
      const AttentionResult& merged = results.at(0);
      merge(std::span(results).subspan(1), merged, backend_from_name(values[0].cast<std::string>()),
            current_stream(merged.out.device));
    } catch (const Error& error) {
      rethrow_for_python(error);
    }
  });
}

}  // namespace

TILESIEVE_EXPORT(paged_attention, run_paged)
TILESIEVE_EXPORT(append_kv, run_append)
TILESIEVE_EXPORT(merge_function, merge_function)

}  // namespace tilesieve::bindings
