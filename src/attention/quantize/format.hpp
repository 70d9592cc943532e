// The rules by which 8-bit attention rounds its operands, on every back end.
// docs/using/eight-bit.md explains them.
#pragma once

#include <cmath>
#include <limits>

#include "attention/problem.hpp"
#include "core/portable.hpp"

namespace tilesieve::attn::eight_bit {

inline constexpr int kMaxChannels = 256;

// The bytes in a row of the tensor cores' operands.
inline constexpr int kRowBytes = 128;

inline constexpr float kLargestInt8 = 127;
inline constexpr float kLargestE4M3 = 448;

// A sum with this is a whole number, whose lowest byte is the other term's, rounded to nearest
// even.
inline constexpr float kWholeNumbers = 0x1.8p23F;

// Q and K are padded with zeros to this many channels, and rotated.
TS_HOST_DEVICE int rotated_width(const Extents& size) {
  const int channels = max_of(size.head_dim, size.value_dim);
  return channels <= 64 ? 64 : round_up(channels, kRowBytes);
}

// The keys that share a scale: those of one step of the kernel.
TS_HOST_DEVICE constexpr int tile_keys_of(int width) { return width <= kRowBytes ? 128 : 64; }

// What one unit of a rounded number is worth. Never so small that its inverse overflows.
TS_HOST_DEVICE float scale_for(float largest_magnitude, float largest_code) {
  return max_of(largest_magnitude, 0x1p-100F) * (1 / largest_code);
}

// A channel's element is `mean + scale * code`.
struct alignas(8) ChannelScale {
  float mean;
  float scale;
};

// What is known of one channel over some keys, or of its magnitudes over some queries.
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

  // A query that is not finite spoils only its own row.
  TS_HOST_DEVICE void add_query(float element) {
    if (fabsf(element) <= kLargest) add(fabsf(element));
  }

  [[nodiscard]] TS_HOST_DEVICE float mean() const {
    return sum / static_cast<float>(max_of(count, 1));
  }

  // For V. An e4m3 number's error grows with it, so only as much of the mean is taken out as makes
  // no element larger: a sink's value is near zero, and most of a row's weight lies on it.
  [[nodiscard]] TS_HOST_DEVICE ChannelScale scale() const {
    const float centre =
        count == 0 ? 0 : clamp_to(mean(), 2 * min_of(greatest, 0.F), 2 * max_of(least, 0.F));
    return {centre, scale_for(max_of(greatest - centre, centre - least), kLargestE4M3)};
  }
};

// A channel of K loses its mean and is divided by `scale`, and that of Q is multiplied by it. Both
// then have the same spread, so an outlier channel in either keeps only the root of its excess.
TS_HOST_DEVICE ChannelScale balance(const ChannelSummary& queries, const ChannelSummary& keys) {
  // A few large queries count for little, but none is left far beyond the spread.
  constexpr float kLeastShareOfLargest = 1.F / 64;
  const auto root = [](float spread) { return sqrtf(clamp_to(spread, 0x1p-100F, 0x1p100F)); };
  const float mean = keys.mean();
  return {mean, root(max_of(keys.greatest - mean, mean - keys.least)) /
                    root(max_of(queries.mean(), kLeastShareOfLargest * queries.greatest))};
}

}  // namespace tilesieve::attn::eight_bit
