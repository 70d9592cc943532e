#include "hw/sim/seam/math.hpp"

#include <cmath>
#include <limits>

namespace tilesieve::hw {
namespace {

constexpr std::uint16_t kCanonicalNan = 0x7fff;

// Scaling by this lines fp16's exponents up with fp32's, subnormals included.
constexpr float kBiasGap = 0x1p112F;

float flushed(float x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

std::uint32_t shift_to_nearest_even(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

}  // namespace

std::uint16_t sim::round_to_bfloat16(float value) {
  if (std::isnan(value)) return kCanonicalNan;
  return shift_to_nearest_even(std::bit_cast<std::uint32_t>(value), 16);
}

std::uint16_t sim::round_to_float16(float value) {
  if (std::isnan(value)) return kCanonicalNan;
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (size >= 65520.0F) return sign | 0x7c00;
  if (size < 0x1p-14F) return sign | static_cast<std::uint32_t>(std::nearbyint(size * 0x1p24F));
  return sign | shift_to_nearest_even(std::bit_cast<std::uint32_t>(size / kBiasGap), 13);
}

float sim::widen_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  float size = 0;
  if (magnitude >= 0x7c00) {
    size = std::bit_cast<float>(magnitude << 13 | 0x7f800000U);
  } else if (magnitude < 0x400) {
    size = static_cast<float>(magnitude) * 0x1p-24F;
  } else {
    size = std::bit_cast<float>(magnitude << 13) * kBiasGap;
  }
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(size) | (bits & 0x8000U) << 16);
}

float exp2(float x) { return x < -126.0F ? 0.0F : std::exp2(x); }
float log2(float x) { return std::log2(flushed(x)); }
float tanh(float x) { return std::tanh(x); }
float reciprocal(float x) { return flushed(1.0F / flushed(x)); }

std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= static_cast<std::uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}

}  // namespace tilesieve::hw
