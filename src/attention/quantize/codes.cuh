// Four numbers as the four bytes of a word, the first at the lowest address.
#pragma once

#include <cstdint>

#include "attention/quantize/format.hpp"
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

TS_DEVICE hw::Vector<ChannelScale, 4> load_four(const ChannelScale* first) {
  return hw::load_constant(reinterpret_cast<const hw::Vector<ChannelScale, 4>*>(first));
}

// Of codes that have had kWholeNumbers added, which spares the slow conversion unit.
TS_DEVICE std::uint32_t lowest_bytes(const Four& codes) {
  const auto bits = [&](int i) { return same_bits<std::uint32_t>(codes[i]); };
  return hw::permute_bytes(hw::permute_bytes(bits(0), bits(1), 0x40),
                           hw::permute_bytes(bits(2), bits(3), 0x40), 0x5410);
}

// Rounds the products, which must lie within [-127, 127].
TS_DEVICE std::uint32_t int8_codes(const Four& numbers, float factor) {
  const auto code = [&](int i) { return hw::fma(numbers[i], factor, kWholeNumbers); };
  return lowest_bytes({code(0), code(1), code(2), code(3)});
}

TS_DEVICE std::uint32_t e4m3_codes(const Four& numbers) {
  return hw::pack_fp8<Float8E4M3>(numbers[0], numbers[1]) |
         std::uint32_t{hw::pack_fp8<Float8E4M3>(numbers[2], numbers[3])} << 16;
}

}  // namespace tilesieve::attn::eight_bit
