// Which weights dropout removes: a function of the seed and the pair alone, so that every back end
// and both passes agree whatever their tiles.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"

namespace tilesieve::attn {

// The random words of one batch entry and head. A pair's counter is linear in its row and key, so a
// thread finds those of its other pairs by adding constants.
struct DropoutStream {
  static constexpr std::uint32_t kPerRow = 0xC13FA9A9;
  static constexpr std::uint32_t kPerKey = 0x91E10DA5;

  std::uint32_t start;
  std::uint32_t salt;

  [[nodiscard]] TS_HOST_DEVICE std::uint32_t counter(int row, int key) const {
    return start + static_cast<std::uint32_t>(row) * kPerRow +
           static_cast<std::uint32_t>(key) * kPerKey;
  }
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t word(std::uint32_t counter) const {
    return (counter ^ counter >> 16 ^ salt) * counter;
  }
};

struct Dropout {
  // A shard of a call gets that call's streams by adding these to its seed: see torch/_dtensor.py.
  static constexpr std::uint64_t kPerBatch = 0x9E3779B97F4A7C15;
  static constexpr std::uint64_t kPerHead = 0xD1B54A32D192ED03;

  std::uint32_t threshold = 0;  // a pair drops if its word is lower
  float gain = 1;               // of the weights that stay
  std::uint64_t seed = 0;
  const std::int64_t* stored_seed = nullptr;  // is added, if there is one

  static Dropout of(double share) {
    if (share == 1) return {UINT32_MAX, 0};
    return {static_cast<std::uint32_t>(share * 0x1p32), static_cast<float>(1 / (1 - share))};
  }

  [[nodiscard]] TS_HOST_DEVICE bool drops() const { return threshold != 0; }

  // SplitMix64's finalizer.
  [[nodiscard]] TS_HOST_DEVICE DropoutStream stream(int batch, int head) const {
    std::uint64_t bits = seed + (batch + 1) * kPerBatch + head * kPerHead;
    if (stored_seed != nullptr) bits += hw::load_constant(stored_seed);
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    bits ^= bits >> 31;
    return {static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)};
  }
};

}  // namespace tilesieve::attn
