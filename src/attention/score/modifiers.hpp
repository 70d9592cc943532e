// What changes a call's scores or weights besides its scale and soft cap, for every back end.
#pragma once

#include <cstdint>

#include "attention/score/dropout.hpp"
#include "attention/strided.hpp"
#include "core/portable.hpp"
#include "mask/intervals/rules.hpp"

namespace tilesieve::attn {

// A finite bias counts as at least this, which is still finite in base 2.
inline constexpr float kLowestBias = -2e38F;

// Beyond this, lse is too coarse to give a row's weights back.
inline constexpr float kHugeLse = 512;

struct Alibi {
  const float* slopes = nullptr;  // null for none
  int entry_stride = 0;           // from one batch entry or packed sequence to the next
  int offset = 0;                 // row i stands at position i + offset
  // Has a count only if the sequences of a varlen call have their own slopes or offsets.
  mask::rule::Sequences packing{};

  struct Entry {
    const float* slopes;  // [heads]
    int offset;
  };

  // Of the tile that starts at `key`. No tile spans two packed sequences.
  [[nodiscard]] TS_HOST_DEVICE Entry entry(int batch, int key) const {
    if (packing.count == 0) return {slopes + std::int64_t{batch} * entry_stride, offset};
    const int end = clamp_to(packing.offsets_up_to(key), 1, packing.count);
    return {slopes + std::int64_t{end - 1} * entry_stride, packing.offset_before(end)};
  }
};

struct ScoreModifiers {
  // [batch, heads, rows, keys], with a stride of 0 on each axis that it broadcasts over. The stride
  // of the keys is 0 or 1, and that of the rows is under kMostBiasStride.
  Strided bias;
  bool bias_in_pairs = false;  // an even key and the next are one aligned load
  Alibi alibi;
  Dropout dropout;

  static constexpr std::int64_t kMostBiasStride = 1 << 28;

  [[nodiscard]] TS_HOST_DEVICE bool has_bias() const { return bias.data != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE bool has_alibi() const { return alibi.slopes != nullptr; }
  [[nodiscard]] TS_HOST_DEVICE bool adds() const { return has_bias() || has_alibi(); }
  [[nodiscard]] TS_HOST_DEVICE bool any() const { return adds() || dropout.drops(); }
};

}  // namespace tilesieve::attn
