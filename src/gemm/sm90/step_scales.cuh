// The scales that vary along K, on their way from the factor warps to the math warps. They travel
// in batches of steps that use a whole 32-byte sector of each row.
#pragma once

#include <bit>

#include "gemm/common/tile_factors.cuh"
#include "hw/ring.cuh"

namespace tilesieve::gemm::sm90 {

inline constexpr int kBatchSteps = 8;

template <class Config, bool = Config::kScaled>
struct StepScales {
  static constexpr int kDepth = 2;
  static constexpr int kSlots = kDepth * kBatchSteps;  // one for each step
  // The strips that a thread reads as one vector.
  static constexpr int kRun = min_of<int>(std::bit_ceil<unsigned>(Config::kStrips), 4);
  static constexpr int kPaddedStrips = round_up(Config::kStrips, kRun);

  hw::Ring<kDepth> ring;
  // The padding spreads steps four apart over the banks.
  Floats<Config::kTokens + 4> tokens[kSlots];
  Floats<kPaddedStrips * kSlots> strips;

  static TS_DEVICE int strip_index(int strip, int slot) {
    return (strip / kRun * kSlots + slot) * kRun + strip % kRun;
  }
};

template <class Config>
struct StepScales<Config, false> {
  static constexpr int kDepth = 1;
  hw::Ring<kDepth> ring;  // stays unused
};

// A math thread's scales for one step: of its two rows if wide, of its columns if narrow.
template <class Config>
struct ThreadScales {
  hw::Array<float, Config::kWide ? 2 : Config::kTokens / 4> tokens;
  hw::Array<float, Config::kWide ? Config::kStrips : 1> strips;

  // For element `i` of the accumulator.
  [[nodiscard]] TS_DEVICE float operator[](int i) const {
    const int token = Config::kWide ? i / 2 % 2 : i / 4 * 2 + i % 2;
    const int strip = Config::kWide ? i / 4 * 8 / Config::kStripChannels : 0;
    return tokens[token] * strips[strip];
  }
};

// The same for a wide tile, multiplied out: strip by strip, the scales of the two rows.
template <class Config>
struct StripScales {
  hw::Accumulator<round_up(4 * Config::kStrips, 8)> products;  // since that can be pinned

  [[nodiscard]] TS_DEVICE float operator[](int i) const {
    return products[i / 4 * 8 / Config::kStripChannels * 2 + i / 2 % 2];
  }
};

// Left to itself, the compiler multiplies among the additions, for which the tensor cores wait.
template <class Config>
TS_DEVICE auto multiplied_out(const ThreadScales<Config>& scales) {
  if constexpr (Config::kWide && Config::kScaled) {
    StripScales<Config> result{};
    TS_UNROLL
    for (int i = 0; i < 2 * Config::kStrips; ++i) {
      result.products[i] = scales.tokens[i % 2] * scales.strips[i / 2];
    }
    hw::pin(result.products);
    return result;
  } else {
    return scales;
  }
}

// A math warp's end of the ring. Without such scales, it does nothing.
template <class Config>
class StepScaleReader {
 public:
  TS_DEVICE StepScaleReader(StepScales<Config>& shared, int warp)
      : shared_(shared), ring_(shared.ring), warp_(warp) {}

  // Before the first step of a block's work.
  TS_DEVICE void start() {
    if constexpr (Config::kScaled) {
      const int slot = ring_.wait_filled() * kBatchSteps;
      const int lane = hw::lane_index();
      const int strip = Config::kWide ? 0 : warp_ * 16 / Config::kStripChannels;
      tokens_ = shared_.tokens[slot].at(Config::kWide ? warp_ * 16 + lane / 4 : lane % 4 * 2);
      strips_ = shared_.strips.at(Shared::strip_index(strip, slot));
    }
  }

  // Steps are counted from there. Each is entered, and then loaded.
  TS_DEVICE void enter(int step) {
    if constexpr (Config::kScaled) {
      if (step % kBatchSteps != 0 || step == 0) return;
      ring_.release_as_warp();
      move(ring_.stage() == 0 ? -Shared::kSlots : 0);
      ring_.wait_filled();
    }
  }

  TS_DEVICE ThreadScales<Config> load() {
    ThreadScales<Config> scales{};
    if constexpr (Config::kScaled) {
      read(scales);
      move(1);
    }
    return scales;
  }

  // After the wait for a work's last step, which has gathered the warp.
  TS_DEVICE void finish() {
    if constexpr (Config::kScaled) ring_.release_after_wgmma();
  }

 private:
  using Shared = StepScales<Config>;
  static constexpr int kFloat = sizeof(float);

  TS_DEVICE void move(int slots) {
    tokens_ = tokens_ + slots * static_cast<int>(sizeof(shared_.tokens[0]));
    strips_ = strips_ + slots * Shared::strip_index(0, 1) * kFloat;
  }

  TS_DEVICE void read(ThreadScales<Config>& scales) const {
    if constexpr (Config::kWide) {
      scales.tokens = {hw::load_shared<float>(tokens_),
                       hw::load_shared<float>(tokens_ + 8 * kFloat)};
      TS_UNROLL
      for (int first = 0; first < Config::kStrips; first += Shared::kRun) {
        const auto run = hw::load_shared<hw::Vector<float, Shared::kRun>>(
            strips_ + Shared::strip_index(first, 0) * kFloat);
        TS_UNROLL
        for (int i = 0; i < min_of(Shared::kRun, Config::kStrips - first); ++i) {
          scales.strips[first + i] = run[i];
        }
      }
    } else {
      scales.strips[0] = hw::load_shared<float>(strips_);
      TS_UNROLL
      for (int group = 0; group < Config::kTokens / 8; ++group) {
        const auto pair = hw::load_shared<hw::Vector<float, 2>>(tokens_ + 8 * group * kFloat);
        scales.tokens[2 * group] = pair[0];
        scales.tokens[2 * group + 1] = pair[1];
      }
    }
  }

  const Shared& shared_;
  hw::RingReader<Shared::kDepth> ring_;
  int warp_;
  hw::SharedAddress tokens_{};  // of the next step
  hw::SharedAddress strips_{};
};

}  // namespace tilesieve::gemm::sm90
