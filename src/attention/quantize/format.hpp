// The rules by which 8-bit attention rounds its operands, on every back end.
// docs/using/eight-bit.md explains them.
#pragma once

#include <cstdint>
#include <limits>

#include "attention/problem.hpp"
#include "core/portable.hpp"
#include "mask/plan.hpp"

namespace tilesieve::attn::eight_bit {

inline constexpr int kMaxChannels = 128;

// The keys that share a scale.
inline constexpr int kTileKeys = 128;

inline constexpr float kLargestInt8 = 127;
inline constexpr float kLargestE4M3 = 448;

// A row's largest weight is stored as 2^5. That leaves most of e4m3's range to the smaller ones,
// and lets the maximum grow fourteenfold before the output must be rescaled.
inline constexpr int kWeightLift = 5;

// Means and scales belong to a slot: one KV head of one batch entry.
TS_HOST_DEVICE std::int64_t slot_of(const Extents& size, int batch, int kv_head) {
  return std::int64_t{batch} * size.kv_heads + kv_head;
}

// What one unit of a rounded number is worth. Never so small that its inverse overflows.
TS_HOST_DEVICE float scale_for(float largest_magnitude, float largest_code) {
  return max_of(largest_magnitude, 0x1p-100F) * (1 / largest_code);
}

// A channel's element is `mean + scale * code`.
struct alignas(8) ChannelScale {
  float mean;
  float scale;
};

// What is known of one channel over some keys.
struct alignas(16) ChannelSummary {
  static constexpr float kLargest = std::numeric_limits<float>::max();

  float sum = 0;
  float least = kLargest;
  float greatest = -kLargest;
  int count = 0;

  TS_HOST_DEVICE void add(const ChannelSummary& other) {
    sum += other.sum;
    least = min_of(least, other.least);
    greatest = max_of(greatest, other.greatest);
    count += other.count;
  }

  TS_HOST_DEVICE void add(float element) { add({element, element, element, 1}); }

  [[nodiscard]] TS_HOST_DEVICE float mean() const {
    return sum / static_cast<float>(max_of(count, 1));
  }

  // For V. A mean far below e4m3's steps stays in: taking it out would move few codes, so it would
  // be counted twice when it comes back.
  [[nodiscard]] TS_HOST_DEVICE ChannelScale scale() const {
    constexpr float kLeastShareOfRange = 1.F / 64;
    const bool matters = max_of(mean(), -mean()) >= kLeastShareOfRange * (greatest - least);
    const float centre = matters ? mean() : 0;
    return {centre, scale_for(max_of(greatest - centre, centre - least), kLargestE4M3)};
  }
};

// Whether some row of some query head sees the key. Other keys stay out of all means and scales.
TS_HOST_DEVICE bool is_seen(const mask::Plan& plan, const Extents& size, int batch, int kv_head,
                            int key) {
  const int first_slice = plan.slice_of(batch, kv_head * size.group_size(), size.heads);
  const int slices = max_of(plan.mask_heads / size.kv_heads, 1);
  bool seen = false;
  for (int slice = first_slice; slice < first_slice + slices; ++slice) {
    seen |= plan.is_seen(slice, key);
  }
  return seen;
}

}  // namespace tilesieve::attn::eight_bit
