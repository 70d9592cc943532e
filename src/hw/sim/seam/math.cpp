#include "hw/sim/seam/math.hpp"

#include <cmath>
#include <limits>

namespace tilesieve::hw {
namespace {

float flushed(float x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

}  // namespace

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
