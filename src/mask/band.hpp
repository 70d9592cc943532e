// From `causal` and `window` to the forms that plans and rules take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/errors.hpp"
#include "mask/intervals/intervals.hpp"
#include "mask/intervals/rules.hpp"
#include "tilesieve/mask.hpp"

namespace tilesieve::mask {

inline constexpr Band kEmptyBand{kFar, -kFar};

// Throws for a negative side.
inline Reach reach_of(const Window& window, bool causal = false) {
  const auto side = [](std::optional<std::int64_t> given, const char* name) {
    if (given && *given < 0) {
      fail_value("window's ", name, " side must be at least 0, got ", *given,
                 "; use None (in C++, std::nullopt) for an unbounded side");
    }
    return std::min(given.value_or(Reach::kOpen), Reach::kOpen);
  };
  const Reach reach{side(window.left, "left"), side(window.right, "right")};
  return {reach.left, causal ? 0 : reach.right};
}

// Aligned bottom-right. A side that hides nothing is left open, so equal bands share a plan.
inline Band band_of(Reach reach, int q_len, int kv_len) {
  const int offset = kv_len - q_len;
  Band band;
  if (reach.right < q_len - 1) band.min_lag = -offset - static_cast<int>(reach.right);
  if (reach.left < kv_len - 1) band.max_lag = static_cast<int>(reach.left) - offset;
  return band;
}

inline Band causal_band(int q_len, int kv_len) { return band_of({.right = 0}, q_len, kv_len); }

inline Band both(Band a, Band b) {
  return {std::max(a.min_lag, b.min_lag), std::min(a.max_lag, b.max_lag)};
}

}  // namespace tilesieve::mask
