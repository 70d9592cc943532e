// Means and scales belong to one sequence of one slot: a KV head of a batch entry. This is how they
// are numbered, though the host never learns where sequences begin.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.hpp"
#include "core/portable.hpp"
#include "mask/plan.hpp"

namespace tilesieve::attn::eight_bit {

TS_HOST_DEVICE std::int64_t slot_of(const Extents& size, int batch, int kv_head) {
  return std::int64_t{batch} * size.kv_heads + kv_head;
}

// A sequence is cut into pieces of `length` keys from its first. This numbers a slot's pieces, with
// gaps, and without a table.
TS_HOST_DEVICE int piece_number(int sequence, int first_key, int length) {
  return first_key / length + sequence;
}

// What a slot has room for.
struct Room {
  static constexpr int kKeysPerSequence = 64;

  int kv_len;
  int sequences;  // a plan joins any more to the last. This number stands for "no keys".

  static Room of(const ForwardProblem& problem) {
    const Extents& size = problem.size;
    if (problem.masking.form != Masking::kIntervals) return {size.kv_len, 1};
    const int most = problem.masking.sequences.value_or(size.kv_len / kKeysPerSequence + 2);
    return {size.kv_len, std::max(std::min({most, size.q_len, size.kv_len}), 1)};
  }

  [[nodiscard]] TS_HOST_DEVICE int pieces(int length) const {
    return ceil_div(kv_len, length) + sequences - 1;
  }

  // Of arrays with an entry for each sequence, and one for "no keys".
  [[nodiscard]] TS_HOST_DEVICE std::int64_t entry(std::int64_t slot, int sequence) const {
    return slot * (sequences + 1) + sequence;
  }
};

// The sequences of one slot.
class SlotSequences {
 public:
  struct Piece {
    int sequence;
    mask::Range keys;  // empty in a gap
  };

  TS_HOST_DEVICE SlotSequences(const mask::Plan& plan, const Extents& size, int batch, int kv_head)
      : plan_(plan), slice_(plan.slice_of(batch, kv_head * size.group_size(), size.heads)) {}

  [[nodiscard]] TS_HOST_DEVICE int count() const {
    return plan_.has_mask() ? plan_.counts(slice_).sequences - 1 : 1;
  }

  [[nodiscard]] TS_HOST_DEVICE mask::Sequence operator[](int index) const {
    return plan_.sequence(slice_, index);
  }

  // The last that begins at or before `key`, each counted `spacing` keys later than the one before.
  [[nodiscard]] TS_HOST_DEVICE int at_key(std::int64_t key, int spacing = 0) const {
    int low = 0;
    for (int high = count(); high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool begun = (*this)[middle].keys.begin + std::int64_t{middle} * spacing <= key;
      low = begun ? middle : low;
      high = begun ? high : middle;
    }
    return low;
  }

  // The inverse of piece_number.
  [[nodiscard]] TS_HOST_DEVICE Piece piece(int number, int length) const {
    const int sequence = at_key((number + std::int64_t{1}) * length - 1, length);
    const mask::Range all = (*this)[sequence].keys;
    const int index = number - piece_number(sequence, all.begin, length);
    if (index < 0 || index >= ceil_div(all.size(), length)) return {sequence, {}};
    const int first = all.begin + index * length;
    return {sequence, {first, min_of(first + length, all.end)}};
  }

  // Whether some row of some query head sees the key. Other keys stay out of all means and scales.
  [[nodiscard]] TS_HOST_DEVICE bool is_seen(const mask::Sequence& of, int key) const {
    if (!of.keys.contains(key)) return false;
    const int tile = plan_.own_tile(of) + (key - of.keys.begin) / plan_.tile().keys;
    bool seen = false;
    for (int slice = slice_; slice < slice_ + plan_.slices_per_kv_head(); ++slice) {
      seen |= plan_.is_seen(slice, key, plan_.key_tile(slice, tile).seen_by);
    }
    return seen;
  }

 private:
  const mask::Plan& plan_;
  int slice_;
};

}  // namespace tilesieve::attn::eight_bit
