#include "attention/api/modifiers.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilesieve::attn {
namespace {

void check_bias(const Call& call, const TensorView& bias) {
  if (call.packing) fail_value("attention_varlen takes no bias; pass it to attention, with a mask");
  require_numbers(bias, "bias", call.tensors.q);
  const Extents& size = call.size;
  const std::array<std::int64_t, 4> scores{size.batch, size.heads, size.q_len, size.kv_len};
  const auto fits = [](std::int64_t own, std::int64_t whole) { return own == 1 || own == whole; };
  if (bias.rank > 4 || !std::equal(bias.shape.begin(), bias.shape.begin() + bias.rank,
                                   scores.end() - bias.rank, fits)) {
    fail_value("bias must broadcast to [batch, heads, q_len, kv_len] = ", shape_text(scores),
               ", got ", shape_text(bias));
  }
}

void check_slopes(const Call& call, const TensorView& slopes) {
  require_numbers(slopes, "alibi_slopes", call.tensors.q);
  const int entries = call.packing ? call.packing->count : call.size.batch;
  const bool leads = slopes.rank == 1 ||
                     (slopes.rank == 2 && (slopes.shape[0] == 1 || slopes.shape[0] == entries));
  if (!leads || slopes.shape[slopes.rank - 1] != call.size.heads) {
    fail_value("alibi_slopes must have shape [", call.size.heads, "] or [", entries, ", ",
               call.size.heads, "], got ", shape_text(slopes));
  }
}

void check_dropout(const Call& call) {
  const AttentionOptions& options = call.options;
  if (std::isnan(options.dropout) || options.dropout < 0 || options.dropout > 1) {
    fail_value("dropout must be from 0 to 1, got ", options.dropout);
  }
  if (options.dropout > 0 && !options.seed && !options.stored_seed) {
    fail_value("dropout needs a seed or a stored_seed, and the same in both passes");
  }
  if (!options.stored_seed) return;
  require_well_formed(*options.stored_seed, "seed");
  require_device(*options.stored_seed, "seed", call.tensors.q.device, "q");
  require_dtype(*options.stored_seed, "seed", DType::kInt64);
  if (element_count(*options.stored_seed) != 1) {
    fail_value("seed must have one element, got shape ", shape_text(*options.stored_seed));
  }
}

bool loads_in_pairs(const Strided& bias) {
  const std::uintptr_t pair_bytes = std::uintptr_t{2} * size_of(bias.dtype);
  return bias.strides[3] == 1 && (bias.strides[0] | bias.strides[1] | bias.strides[2]) % 2 == 0 &&
         reinterpret_cast<std::uintptr_t>(bias.data) % pair_bytes == 0;
}

Alibi lay_out_alibi(const Call& call, Staging& staging) {
  const TensorView& slopes = *call.options.alibi_slopes;
  const bool each_has_own = slopes.rank == 2 && slopes.shape[0] > 1;
  Alibi alibi{staging.floats(slopes, Role::kInput), each_has_own ? call.size.heads : 0,
              call.size.kv_len - call.size.q_len};
  if (call.packing && (each_has_own || !call.has_one_band)) alibi.packing = *call.packing;
  return alibi;
}

}  // namespace

void check_modifiers(const Call& call) {
  if (call.options.bias) check_bias(call, *call.options.bias);
  if (call.options.alibi_slopes) check_slopes(call, *call.options.alibi_slopes);
  check_dropout(call);
}

void check_modifier_memory(const Call& call) {
  if (call.options.bias) require_readable(*call.options.bias, "bias");
  if (call.options.alibi_slopes) require_readable(*call.options.alibi_slopes, "alibi_slopes");
  if (call.options.stored_seed) require_readable(*call.options.stored_seed, "seed");
}

ScoreModifiers lay_out_modifiers(const Call& call, Staging& staging) {
  const AttentionOptions& options = call.options;
  ScoreModifiers modifiers;
  if (call.size.kv_len == 0) return modifiers;
  if (options.bias) {
    modifiers.bias = staging.bias(*options.bias);
    modifiers.bias_in_pairs = loads_in_pairs(modifiers.bias);
  }
  if (options.alibi_slopes && element_count(*options.alibi_slopes) > 0) {
    modifiers.alibi = lay_out_alibi(call, staging);
  }
  modifiers.dropout = Dropout::of(options.dropout);
  modifiers.dropout.seed = options.seed.value_or(0);
  if (options.stored_seed) {
    modifiers.dropout.stored_seed = static_cast<const std::int64_t*>(options.stored_seed->data);
  }
  return modifiers;
}

}  // namespace tilesieve::attn
