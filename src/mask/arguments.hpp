// Checks the arguments from which masks are made. Errors name the argument.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "mask/bitmaps/pattern.hpp"
#include "mask/intervals/rules.hpp"
#include "mask/offsets_check.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// A count of tokens: from 0 to kMaxLength.
int checked_length(std::int64_t length, std::string_view name);

// A count of anything else, such as batch entries: within int32.
int checked_count(std::int64_t count, std::string_view name);

struct Input {
  Integers values;
  int batch;
  int heads;
  int length;
};

// Integers [length] or [batch, length], or with `max_rank` 3 also [batch, heads, length].
Input per_token(const TensorView& view, std::string_view name, int max_rank = 2);

// The same, where only zero and nonzero matter: any dtype but FP8.
Input truth_per_token(const TensorView& view, std::string_view name);

// Integers [batch, heads, kv_len, n].
Input row_indices(const TensorView& view, std::string_view name);

// Integers [] or [batch].
Input per_batch_entry(const TensorView& view, std::string_view name);

// Booleans or integers [batch, heads, rows, keys] or [rows, keys].
Pattern pairs(const TensorView& given, std::string_view name);

// `view` with its missing leading axes, and those of one entry, repeated to `shape`.
TensorView broadcast(const TensorView& view, std::string_view name,
                     const std::array<std::int64_t, 4>& shape);

struct Offsets {
  const TensorView& view;
  const char* name;  // a literal, since the GPU may report it much later
  int length;        // of the token axis that they divide
};

// Checks shapes alone.
rule::Sequences sequences(const Offsets& q, const Offsets& k, Reach reach);

// These two are for offsets that `sequences` has accepted.
OffsetsCheck offsets_check(const Offsets& q, const Offsets& k);
// Checks addresses, and values on the CPU. A GPU's could not be read without waiting.
void require_good_offsets(const Offsets& q, const Offsets& k);

}  // namespace tilesieve::mask
