// Four numbers as the four bytes of a word, the first at the lowest address.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/float16.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn::eight_bit {

using Four = hw::Vector<float, 4>;

template <class Element>
TS_DEVICE Four unpack_four(std::uint32_t low, std::uint32_t high) {
  const auto first = hw::unpack<Element>(low);
  const auto second = hw::unpack<Element>(high);
  return {first[0], first[1], second[0], second[1]};
}

TS_DEVICE float largest_magnitude(float so_far, const Four& numbers) {
  TS_UNROLL
  for (int i = 0; i < 4; ++i) so_far = hw::max(so_far, fabsf(numbers[i]));
  return so_far;
}

// Rounds the products, which must lie within [-127, 127], to nearest even. Adding 1.5 * 2^23 leaves
// the integer in the lowest byte, and spares the slow conversion unit.
TS_DEVICE std::uint32_t int8_codes(const Four& numbers, float factor) {
  const auto code = [&](int i) {
    return same_bits<std::uint32_t>(hw::fma(numbers[i], factor, 0x1.8p23F));
  };
  return hw::permute_bytes(hw::permute_bytes(code(0), code(1), 0x40),
                           hw::permute_bytes(code(2), code(3), 0x40), 0x5410);
}

TS_DEVICE std::uint32_t e4m3_codes(const Four& numbers) {
  return hw::pack_fp8<Float8E4M3>(numbers[0], numbers[1]) |
         std::uint32_t{hw::pack_fp8<Float8E4M3>(numbers[2], numbers[3])} << 16;
}

}  // namespace tilesieve::attn::eight_bit
