// The float64 reference and the input generator. `_lab/reference.py` checks the shapes.
#include "lab/reference.hpp"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>

#include "attention/cpu/tile_math.hpp"
#include "bindings/ffi.hpp"
#include "lab/inputs.hpp"

namespace tilesieve::bindings {
namespace {

// NumPy has no bf16, so its bits come as int16.
TensorView floats_of(const ffi::Tensor& tensor, std::string_view name) {
  TensorView view = view_of(tensor, name);
  if (view.dtype == DType::kInt16) view.dtype = DType::kBFloat16;
  return view;
}

std::optional<TensorView> floats_of(const OptionalTensor& tensor, std::string_view name) {
  return tensor.has_value() ? std::optional(floats_of(*tensor, name)) : std::nullopt;
}

template <class T>
std::optional<T> optional_of(const ffi::Optional<T>& value) {
  return value.has_value() ? std::optional<T>(*value) : std::nullopt;
}

std::vector<std::int64_t> indices_of(const ffi::Shape& list) { return {list.begin(), list.end()}; }

void fill_with_gaussian(const ffi::Tensor& flat, std::int64_t seed) {
  const TensorView view = floats_of(flat, "the array");
  lab::fill_gaussian(view.data, view.dtype, view.shape[0], seed);
}

// For each result: its name, its float64 values, and its tolerance.
ffi::Array<ffi::Array<ffi::Any>> expected_results(
    const ffi::Tensor& q, const ffi::Tensor& k, const ffi::Tensor& v, const OptionalTensor& sinks,
    const OptionalTensor& d_out, const OptionalTensor& d_lse, const OptionalTensor& indices,
    bool causal, const ffi::Optional<std::int64_t>& left, const ffi::Optional<std::int64_t>& right,
    const ffi::Optional<double>& scale, const ffi::Optional<double>& softcap,
    const OptionalTensor& bias, const OptionalTensor& alibi_slopes, double dropout,
    std::int64_t seed, bool with_max_logit, const ffi::Shape& batches, const ffi::Shape& kv_heads,
    const ffi::Shape& rows, const ffi::Shape& keys) {
  const lab::AttentionCase attention{.q = floats_of(q, "q"),
                                     .k = floats_of(k, "k"),
                                     .v = floats_of(v, "v"),
                                     .visibility = {view_of(indices, "indices"),
                                                    causal,
                                                    causal,
                                                    {optional_of(left), optional_of(right)}},
                                     .scale = optional_of(scale),
                                     .softcap = optional_of(softcap),
                                     .sinks = floats_of(sinks, "sinks"),
                                     .d_out = floats_of(d_out, "d_out"),
                                     .d_lse = floats_of(d_lse, "d_lse"),
                                     .bias = floats_of(bias, "bias"),
                                     .alibi_slopes = floats_of(alibi_slopes, "alibi_slopes"),
                                     .dropout = dropout,
                                     .seed = static_cast<std::uint64_t>(seed),
                                     .with_max_logit = with_max_logit};
  const lab::Sample sample{indices_of(batches), indices_of(kv_heads), indices_of(rows),
                           indices_of(keys)};

  ffi::Array<ffi::Array<ffi::Any>> results;
  for (const auto& [name, expected] : lab::expect(attention, sample)) {
    const ffi::Bytes values(reinterpret_cast<const char*>(expected.values.data()),
                            expected.values.size() * sizeof(double));
    results.push_back({ffi::String(name), values, expected.tolerance});
  }
  return results;
}

ffi::String instruction_set() { return attn::cpu::chosen_tile_math().name; }

}  // namespace

TILESIEVE_EXPORT(fill_gaussian, fill_with_gaussian)
TILESIEVE_EXPORT(reference_attention, expected_results)
TILESIEVE_EXPORT(cpu_instruction_set, instruction_set)

}  // namespace tilesieve::bindings
