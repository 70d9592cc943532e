// Each row's lse and delta, in a form that the tensor cores can subtract.
//
// A row is a column of the backward pass's transposed tiles, so each math thread would have to load
// 32 such numbers a step from shared memory, whose bandwidth limits the kernel. One more slice of
// the product costs less: ones on the left, and on the right a number as a sum of three bf16 terms,
// which is exact.
#pragma once

#include <cstdint>

#include "attention/fragments.cuh"
#include "hw/hw.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn {

// One row's eight elements: the three terms of either number, and a zero.
struct alignas(16) RowTerms {
  using Words = hw::Array<std::uint32_t, 2>;

  Words minus_lse;  // as a score
  Words minus_delta;

  // Any lse will do where all pairs are hidden, or the operands are zeros.
  static TS_DEVICE RowTerms of(float lse, float delta, float to_score) {
    return {split(lse == -kInfinity ? 0 : -lse * to_score), split(-delta)};
  }

  [[nodiscard]] TS_DEVICE float delta() const {
    const auto leading = hw::unpack<BFloat16>(minus_delta[0]);
    return -(leading[0] + (leading[1] + hw::unpack<BFloat16>(minus_delta[1])[0]));
  }

  // An infinite number becomes a large one, since the other's picker multiplies it by zero.
  static TS_DEVICE Words split(float number) {
    constexpr float kLargest = 0x1p127F;
    if (number > kLargest) number = kLargest;
    if (number < -kLargest) number = -kLargest;
    const auto rounded = [](float x) { return hw::unpack<BFloat16>(hw::pack<BFloat16>(x, 0))[0]; };
    const float rest = number - rounded(number);
    return {hw::pack<BFloat16>(number, rest), hw::pack<BFloat16>(rest - rounded(rest), 0)};
  }
};

using TermOperand = hw::SharedOperand<BFloat16, hw::Major::kK>;

// An operand without a swizzle is made of blocks of eight rows by 16 bytes: two across a slice.
TS_DEVICE TermOperand blocks_at(hw::SharedAddress first, int bytes_across, int bytes_down) {
  return {static_cast<std::uint64_t>(bytes_down / 16) << 32 |
          (hw::descriptor_start(first) + (bytes_across / 16 << 16))};
}

inline constexpr int kTermBlockBytes = 8 * sizeof(RowTerms);

// The right operand: the terms of a block of rows. The slice's second half reads them again.
template <int kRows>
class alignas(kTermBlockBytes) TermTile {
 public:
  static constexpr int kBytes = kRows * sizeof(RowTerms);

  [[nodiscard]] TS_DEVICE TermOperand operand() const {
    return blocks_at(hw::address_of(*this), 0, kTermBlockBytes);
  }

 private:
  [[maybe_unused]] hw::Shared<RowTerms> rows_[kRows];
};

// The left operands: ones that meet the terms of one number, and zeros. All their rows are alike.
class alignas(kTermBlockBytes) TermPickers {
 public:
  enum Pick : std::uint8_t { kLse, kDelta, kNeither };

  // By one warp.
  TS_DEVICE void fill() {
    constexpr std::uint32_t kOnes = 0x3f803f80U;
    const int lane = hw::lane_index();
    TS_UNROLL
    for (int pick = kLse; pick <= kNeither; ++pick) {
      hw::store_shared(hw::address_of(words_[pick][lane]), lane % 4 / 2 == pick ? kOnes : 0);
    }
  }

  [[nodiscard]] TS_DEVICE TermOperand operand(Pick pick) const {
    return blocks_at(hw::address_of(*this) + pick * kTermBlockBytes,
                     (kNeither - pick) * kTermBlockBytes, 0);
  }

 private:
  hw::Shared<std::uint32_t> words_[kNeither + 1][hw::kWarpSize];
};

}  // namespace tilesieve::attn
