// K's rounding errors reach a score only along its query, and the queries beside a tile of keys
// have much in common. So each element is rounded up or down to cancel, along their mean, the
// errors of the elements before it: error diffusion.
#pragma once

#include <cmath>

#include "attention/quantize/format.hpp"
#include "mask/plan.hpp"

namespace tilesieve::attn::eight_bit {

// The queries that stand for those beside one tile.
class QuerySample {
 public:
  static constexpr int kSize = 8;

  // The sequence must have rows. Its last row is beside its last key.
  TS_HOST_DEVICE QuerySample(const Extents& size, int kv_head, const mask::Sequence& sequence,
                             int first_key)
      : rows_(min_of(tile_keys_of(rotated_width(size)), sequence.rows.size())),
        first_row_(clamp_to(sequence.rows.end - (sequence.keys.end - first_key),
                            sequence.rows.begin, sequence.rows.end - rows_)),
        heads_(size.group_size()),
        first_head_(kv_head * heads_) {}

  [[nodiscard]] TS_HOST_DEVICE int row(int index) const {
    return first_row_ + static_cast<int>((2U * index + 1) * rows_ / (2 * kSize));
  }

  [[nodiscard]] TS_HOST_DEVICE int head(int index) const {
    return first_head_ + static_cast<int>(1U * index * heads_ / kSize);
  }

 private:
  int rows_;
  int first_row_;
  int heads_;
  int first_head_;
};

// Turns the sample's sum, balanced and rotated, into the direction for `steered_code`. `signal` is
// its squared length before the rotation, `noise` the same with every other query negated, and
// `largest` its largest magnitude. 0 if the queries have too little in common, or are not finite.
TS_HOST_DEVICE float steering_factor(float signal, float noise, float largest, int width) {
  constexpr float kLeastSignalToNoise = 3;
  // A longer direction cancels an error within fewer elements, but disturbs them more. An element
  // of it above 1 would overshoot.
  constexpr float kSquaredLength = 12;
  const bool agree = signal > kLeastSignalToNoise * noise && signal <= ChannelSummary::kLargest;
  if (!agree) return 0;
  return 1 / max_of(sqrtf(signal) * sqrtf(static_cast<float>(width) / kSquaredLength), largest);
}

// A key's channels diffuse their errors in four chains, each in rising order.
inline constexpr int kChains = 4;
TS_HOST_DEVICE constexpr int chain_of(int channel) { return channel / 8 % kChains; }

// The element's code, plus kWholeNumbers. `drift` is its chain's error along the direction so far.
TS_HOST_DEVICE float steered_code(float element, float direction, float scale, float inverse,
                                  float& drift) {
  // A GPU clamps to [0, 1] for free.
  constexpr float kSpan = 2 * kLargestInt8;
  const float share = (element - drift * direction) * (inverse * (1 / kSpan)) + 0.5F;
  const float code = fminf(fmaxf(share, 0), 1) * kSpan + (kWholeNumbers - kLargestInt8);
  drift += direction * ((code - kWholeNumbers) * scale - element);
  return code;
}

}  // namespace tilesieve::attn::eight_bit
