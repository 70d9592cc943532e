#include "mask/arguments.hpp"

#include <string>

#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilesieve::mask {
namespace {

void require_rank(const TensorView& view, std::string_view name, int least, int most,
                  std::string_view layout) {
  require_well_formed(view, name);
  if (view.rank < least || view.rank > most) {
    fail_value(name, " must have shape ", layout, ", got ", shape_text(view));
  }
}

void require_integers(const TensorView& view, std::string_view name) {
  if (!is_integer(view.dtype)) fail_type(name, " must hold integers, got ", view.dtype);
}

// `view` is [batch, heads, length] or [batch, heads, length, columns].
Input input_of(const TensorView& view, std::string_view name) {
  if (view.shape[2] > kMaxLength) checked_length(view.shape[2], std::string(name) + "'s length");
  return {{view.data, view.dtype, view.strides[0], view.strides[1], view.strides[2],
           view.rank == 4 ? view.strides[3] : 0},
          checked_count(view.shape[0], name),
          checked_count(view.shape[1], name),
          static_cast<int>(view.shape[2])};
}

Input tokens_of(TensorView view, std::string_view name, int max_rank) {
  require_rank(view, name, 1, max_rank,
               max_rank == 2 ? "[batch, length] or [length]"
                             : "[batch, heads, length], [batch, length] or [length]");
  require_readable(view, name);
  if (view.rank == 1) view = with_new_axis(view, 0);
  if (view.rank == 2) view = with_new_axis(view, 1);
  return input_of(view, name);
}

// An additive mask holds 0 for the keys to keep, so taking it for truth values would invert it.
void refuse_negative_floats(const Input& input, std::string_view name) {
  Integers bits = input.values;
  const int bytes = size_of(bits.dtype);
  bits.dtype = bytes == 2 ? DType::kInt16 : bytes == 4 ? DType::kInt32 : DType::kInt64;
  for (int batch = 0; batch < input.batch; ++batch) {
    for (int token = 0; token < input.length; ++token) {
      if (bits.at(batch, 0, token) < 0 && input.values.at(batch, 0, token) != 0) {
        fail_value(name,
                   " must be boolean or hold 0 and 1, got a negative number; for an additive "
                   "mask, pass `mask == 0`");
      }
    }
  }
}

Integers offsets_of(const Offsets& offsets) {
  const auto& [view, name, length] = offsets;
  require_rank(view, name, 1, 1, "[sequences + 1]");
  require_integers(view, name);
  if (view.shape[0] == 0) fail_value(name, " must have shape [sequences + 1], got [0]");
  if (view.shape[0] > INT32_MAX / 2) {
    fail_value(name, " must have fewer than 2^30 entries, got ", view.shape[0]);
  }
  return {.data = view.data, .dtype = view.dtype, .key_stride = view.strides[0]};
}

std::string explain_bad_offset(const LateError& error) {
  using std::to_string;
  std::string found = std::string(error.argument) + " must ascend from 0 to at most " +
                      to_string(error.limit) + ", the number of tokens; entry " +
                      to_string(error.index) + " is " + to_string(error.value);
  if (error.index > 0) return found + ", after " + to_string(error.previous);
  if (error.value < 0 || error.value > error.limit) return found;
  return found + ", and the entries could be lengths; pass 0 and then their running sum";
}

}  // namespace

int checked_length(std::int64_t length, std::string_view name) {
  if (length < 0 || length > kMaxLength) {
    fail_value(name, " must be from 0 to 2^24 (", kMaxLength, "), got ", length);
  }
  return static_cast<int>(length);
}

int checked_count(std::int64_t count, std::string_view name) {
  if (count > INT32_MAX) fail_value(name, " has an axis of ", count, "; the limit is 2^31 - 1");
  return static_cast<int>(count);
}

Input per_token(const TensorView& view, std::string_view name, int max_rank) {
  require_integers(view, name);
  return tokens_of(view, name, max_rank);
}

Input truth_per_token(const TensorView& view, std::string_view name) {
  if (view.dtype == DType::kFloat8E4M3 || view.dtype == DType::kFloat8E5M2) {
    fail_type(name, " must be boolean or hold 0 and 1 in 16 bits or more, got ", view.dtype);
  }
  const Input input = tokens_of(view, name, 2);
  if (!is_gpu(view.device) && !is_integer(view.dtype) && view.dtype != DType::kBool) {
    refuse_negative_floats(input, name);
  }
  return input;
}

Input row_indices(const TensorView& view, std::string_view name) {
  require_integers(view, name);
  require_rank(view, name, 4, 4, "[batch, heads, kv_len, n]");
  require_readable(view, name);
  return input_of(view, name);
}

Input per_batch_entry(const TensorView& view, std::string_view name) {
  require_integers(view, name);
  require_rank(view, name, 0, 1, "[] or [batch]");
  return tokens_of(with_new_axis(view, view.rank), name, 2);
}

Pattern pairs(const TensorView& given, std::string_view name) {
  if (given.dtype != DType::kBool && !is_integer(given.dtype)) {
    fail_type(name, " must hold booleans or integers, nonzero for visible, got ", given.dtype,
              "; for an additive mask of 0 and -inf, pass `mask == 0`");
  }
  const int rank = given.rank == 2 ? 2 : 4;
  require_rank(given, name, rank, rank, "[batch, heads, rows, keys] or [rows, keys]");
  require_readable(given, name);
  const TensorView view = rank == 2 ? with_new_axis(with_new_axis(given, 0), 0) : given;
  return {
      {view.data, view.dtype, view.strides[0], view.strides[1], view.strides[3], view.strides[2]},
      checked_count(view.shape[0], name),
      checked_count(view.shape[1], name),
      checked_length(view.shape[2], std::string(name) + "'s number of rows"),
      checked_length(view.shape[3], std::string(name) + "'s number of keys")};
}

TensorView broadcast(const TensorView& view, std::string_view name,
                     const std::array<std::int64_t, 4>& shape) {
  require_well_formed(view, name);
  TensorView wide = view;
  while (wide.rank < 4) wide = with_new_axis(wide, 0);
  for (int axis = 0; axis < 4; ++axis) {
    if (wide.rank > 4 || (wide.shape[axis] != shape[axis] && wide.shape[axis] != 1)) {
      fail_value(name, " must broadcast to shape ", shape_text(shape), ", got ", shape_text(view));
    }
    if (wide.shape[axis] == 1) wide.strides[axis] = 0;
    wide.shape[axis] = shape[axis];
  }
  return wide;
}

rule::Sequences sequences(const Offsets& q, const Offsets& k, Reach reach) {
  const Integers q_offsets = offsets_of(q);
  const Integers k_offsets = offsets_of(k);
  require_device(k.view, k.name, q.view.device, q.name);
  require_shape(k.view, k.name, {q.view.shape[0]});
  return {q_offsets, k_offsets, static_cast<int>(q.view.shape[0] - 1), reach};
}

OffsetsCheck offsets_check(const Offsets& q, const Offsets& k) {
  return {{offsets_of(q), q.name, q.length},
          {offsets_of(k), k.name, k.length},
          static_cast<int>(q.view.shape[0]),
          explain_bad_offset};
}

void require_good_offsets(const Offsets& q, const Offsets& k) {
  require_readable(q.view, q.name);
  require_readable(k.view, k.name);
  if (is_gpu(q.view.device)) return;
  const OffsetsCheck check = offsets_check(q, k);
  for (int position = 0; position < check.count(); ++position) {
    if (check.is_bad(position)) fail_value(explain_bad_offset(check.error_at(position)));
  }
}

}  // namespace tilesieve::mask
