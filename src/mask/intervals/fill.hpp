// Evaluates rules and expands masks, on the CPU or on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mask/intervals/rules.hpp"
#include "mask/plan.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// HiddenRows [batch, heads, kv_len], with no extent of 0. Rules with flags have one head.
struct Table {
  HiddenRows* values;
  int batch;
  int heads;
  int kv_len;

  [[nodiscard]] TS_HOST_DEVICE std::int64_t size() const {
    return std::int64_t{batch} * heads * kv_len;
  }
  [[nodiscard]] TS_HOST_DEVICE Key key_at(std::int64_t position) const {
    const auto slice = static_cast<int>(position / kv_len);
    return {slice / heads, slice % heads, static_cast<int>(position % kv_len)};
  }
};

// The GPU looks for flags a chunk of tokens at a time, and keeps each chunk's first and last.
inline constexpr int kChunkTokens = 1024;
inline constexpr int kMaxFlagKinds = 2;

struct alignas(8) FlagSpan {
  int first;
  int last;
};

inline std::size_t fill_scratch_bytes(int batch, int kv_len) {
  return sizeof(FlagSpan) * kMaxFlagKinds * batch * ceil_div(kv_len, kChunkTokens);
}

// Element `position` of the boolean form [slices, q_len, kv_len].
TS_HOST_DEVICE bool is_visible(const Plan& outline, std::int64_t position) {
  const std::int64_t line = position / outline.kv_len;
  const auto key = static_cast<int>(position % outline.kv_len);
  const auto slice = static_cast<int>(line / outline.q_len);
  const auto row = static_cast<int>(line % outline.q_len);
  return (outline.hidden_word(slice, key, row - row % kWordRows) >> row % kWordRows & 1U) == 0;
}

void fill_on_cpu(const Rule& rule, const Table& table);
void expand_on_cpu(const Plan& outline, bool* visible);

// These only enqueue work. The simulator's library defines them too.
// Only rules with flags use `scratch`, which is fill_scratch_bytes long.
void fill_on_gpu(const Rule& rule, const Table& table, void* scratch, Stream stream);
void expand_on_gpu(const Plan& outline, bool* visible, Stream stream);

}  // namespace tilesieve::mask
