// The one form that every interval mask takes: for each key, two runs of rows that cannot see it.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace tilesieve::mask {

inline constexpr int kMaxLength = 1 << 24;

// Past any row or key, yet small enough that sums of a few bounds stay within int32.
inline constexpr int kFar = 1 << 26;

// [begin, end); empty when end <= begin.
struct Range {
  int begin;
  int end;

  [[nodiscard]] TS_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] TS_HOST_DEVICE constexpr int size() const { return max_of(end - begin, 0); }
  [[nodiscard]] TS_HOST_DEVICE constexpr bool contains(int index) const {
    return begin <= index && index < end;
  }
};

TS_HOST_DEVICE constexpr Range intersection(Range a, Range b) {
  return {max_of(a.begin, b.begin), min_of(a.end, b.end)};
}

// Bounds lie in [0, kFar]. Tiles are classified best when neighbouring keys use the two runs alike.
struct alignas(16) HiddenRows {
  Range first;
  Range second;
};

// `causal` and `window` together: row i may see key j when min_lag <= i - j <= max_lag.
// Both lie in [-kFar, kFar].
struct Band {
  int min_lag = -kFar;
  int max_lag = kFar;

  // The rows that see at least one of `keys`, and the other way round.
  [[nodiscard]] TS_HOST_DEVICE constexpr Range rows_seeing(Range keys) const {
    return {keys.begin + min_lag, keys.end + max_lag};
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr Range keys_seen_by(Range rows) const {
    return {rows.begin - max_lag, rows.end - min_lag};
  }
  [[nodiscard]] TS_HOST_DEVICE constexpr bool covers(Range rows, Range keys) const {
    return rows.begin - (keys.end - 1) >= min_lag && rows.end - 1 - keys.begin <= max_lag;
  }
  friend constexpr bool operator==(const Band&, const Band&) = default;
};

}  // namespace tilesieve::mask
