// Each constructor checks its arguments and names a rule (rules.hpp).
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "mask/arguments.hpp"
#include "mask/band.hpp"
#include "mask/state.hpp"
#include "mask/verdict.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve {
namespace {

using mask::checked_length;
using mask::Form;
using mask::Input;
using mask::per_token;
using mask::State;
namespace rule = mask::rule;

// As many rows as keys, each key visible to one run of them.
Form square(const Input& input, bool causal) {
  return {input.batch, input.heads, input.length, input.length, causal, true};
}

void require_like_ids(const TensorView& view, std::string_view name, const Input& input,
                      const TensorView& ids, const Input& documents) {
  require_device(view, name, ids.device, "ids");
  if (input.batch != documents.batch || input.length != documents.length) {
    fail_value(name, " must have the shape of ids, ", shape_text(ids), ", got ", shape_text(view));
  }
}

Form band_form(int batch, std::int64_t q_len, std::int64_t kv_len) {
  return {batch, 1, checked_length(q_len, "q_len"), checked_length(kv_len, "kv_len"), false, true};
}

Mask packed(const mask::Offsets& q, const mask::Offsets& k, mask::Reach reach, bool causal,
            Stream stream) {
  const rule::Sequences sequences = mask::sequences(q, k, reach);
  mask::require_good_offsets(q, k);
  const Device device = q.view.device;
  Mask made = State::from_rule({1, 1, q.length, k.length, causal, true}, sequences, device, stream);
  if (is_gpu(device)) {
    const DeviceGuard guard(device);
    mask::judge(mask::offsets_check(q, k), State::of(made), Queue::of(device, stream));
  }
  return made;
}

}  // namespace

Mask Mask::from_row_indices(const TensorView& indices, bool causal, Stream stream) {
  const Input input = mask::row_indices(indices, "indices");
  const std::int64_t n = indices.shape[3];
  if (n != 2 && n != (causal ? 1 : 4)) {
    fail_value("the last axis of indices must be ", causal ? "1 or 2 when" : "2 or 4 unless",
               " causal, got shape ", shape_text(indices));
  }
  const bool one_run = n == (causal ? 1 : 2);
  return State::from_rule({input.batch, input.heads, std::nullopt, input.length, causal, one_run},
                          rule::RowIndices{input.values, static_cast<int>(n), causal},
                          indices.device, stream);
}

Mask Mask::documents(const TensorView& ids, bool causal, Stream stream) {
  const Input input = per_token(ids, "ids");
  return State::from_rule(square(input, causal), rule::Documents{input.values, 0}, ids.device,
                          stream);
}

Mask Mask::from_position_ids(const TensorView& positions, bool causal, Stream stream) {
  const Input input = per_token(positions, "positions");
  return State::from_rule(square(input, causal), rule::Documents{input.values, 1}, positions.device,
                          stream);
}

Mask Mask::from_cu_seqlens(const TensorView& cu_seqlens, std::int64_t length, bool causal,
                           Stream stream) {
  const mask::Offsets offsets{cu_seqlens, "cu_seqlens", checked_length(length, "length")};
  return packed(offsets, offsets, {}, causal, stream);
}

Mask Mask::from_cu_seqlens(const TensorView& cu_seqlens, std::int64_t length,
                           const TensorView& cu_seqlens_k, std::int64_t kv_length, bool causal,
                           Stream stream) {
  // Each sequence has a diagonal of its own, which no band can express.
  return packed({cu_seqlens, "cu_seqlens", checked_length(length, "length")},
                {cu_seqlens_k, "cu_seqlens_k", checked_length(kv_length, "kv_length")},
                mask::reach_of({}, causal), false, stream);
}

Mask Mask::shared_prefix(const TensorView& ids, const TensorView& part, Stream stream) {
  const Input documents = per_token(ids, "ids");
  const Input parts = per_token(part, "part");
  require_like_ids(part, "part", parts, ids, documents);
  return State::from_rule(square(documents, true),
                          rule::SharedPrefix{documents.values, parts.values}, ids.device, stream);
}

Mask Mask::prefix_lm(const TensorView& ids, const TensorView& is_prefix, Stream stream) {
  const Input documents = per_token(ids, "ids");
  const Input prefixes = mask::truth_per_token(is_prefix, "is_prefix");
  require_like_ids(is_prefix, "is_prefix", prefixes, ids, documents);
  return State::from_rule(square(documents, false),
                          rule::PrefixLm{documents.values, prefixes.values}, ids.device, stream);
}

Mask Mask::blockwise(const TensorView& ids, Stream stream) {
  const Input input = per_token(ids, "ids");
  Form form = square(input, true);
  form.one_run = false;
  return State::from_rule(form, rule::Blockwise{input.values}, ids.device, stream);
}

Mask Mask::global_window(std::int64_t length, std::int64_t global_tokens, Window window,
                         Device device, Stream stream) {
  const int tokens = checked_length(length, "length");
  if (global_tokens < 0) fail_value("global_tokens must be at least 0, got ", global_tokens);
  return State::from_rule({.q_len = tokens, .kv_len = tokens},
                          rule::GlobalWindow{mask::to_row(global_tokens), mask::reach_of(window)},
                          device, stream);
}

Mask Mask::eviction(const TensorView& evicted_at, Stream stream) {
  const Input input = per_token(evicted_at, "evicted_at", 3);
  return State::from_rule(square(input, true), rule::RowIndices{input.values, 1, true},
                          evicted_at.device, stream);
}

Mask Mask::padding(const TensorView& keep, Stream stream) {
  const Input input = mask::truth_per_token(keep, "keep");
  return State::from_rule({.batch = input.batch, .kv_len = input.length, .one_run = true},
                          rule::Padding{input.values}, keep.device, stream);
}

Mask Mask::band(std::int64_t q_len, std::int64_t kv_len, std::int64_t q_offset, Window window,
                Device device, Stream stream) {
  return State::from_rule(band_form(1, q_len, kv_len),
                          rule::OffsetBand{{}, q_offset, mask::reach_of(window)}, device, stream);
}

Mask Mask::band(std::int64_t q_len, std::int64_t kv_len, const TensorView& q_offset, Window window,
                Stream stream) {
  const Input input = mask::per_batch_entry(q_offset, "q_offset");
  return State::from_rule(band_form(input.batch, q_len, kv_len),
                          rule::OffsetBand{input.values, 0, mask::reach_of(window)},
                          q_offset.device, stream);
}

}  // namespace tilesieve
