// Conversions between fp32 and the storage types. Written so that the host's loops vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve {

// std::bit_cast, which device code cannot call.
template <class To, class From>
TS_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

TS_HOST_DEVICE float to_float(float value) { return value; }

TS_HOST_DEVICE float to_float(BFloat16 value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16);
}

TS_HOST_DEVICE float to_float(Float16 value) {
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  const std::uint32_t normal = (magnitude << 13) + (rebias << 23);
  const auto subnormal =
      same_bits<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t is_subnormal = magnitude < 0x400U ? ~0U : 0U;
  return same_bits<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                          (value.bits & 0x8000U) << 16);
}

// Rounds to nearest even.
template <class Element>
TS_HOST_DEVICE Element from_float(float value);

template <>
TS_HOST_DEVICE float from_float<float>(float value) {
  return value;
}

template <>
TS_HOST_DEVICE BFloat16 from_float<BFloat16>(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t rounded = is_nan ? 0x7FFF0000U : bits + 0x7FFFU + (bits >> 16 & 1U);
  return {static_cast<std::uint16_t>(rounded >> 16)};
}

template <>
TS_HOST_DEVICE Float16 from_float<Float16>(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return {0x7FFF};
  // Sums with 0.5 are multiples of 2^-24, as fp16's subnormal numbers are.
  const std::uint32_t subnormal =
      same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3F000000U;
  const std::uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xFFFU + (bits >> 13 & 1U)) >> 13;
  const std::uint32_t rounded = magnitude < 0x38800000U ? subnormal : min_of(normal, 0x7C00U);
  return {static_cast<std::uint16_t>(rounded | (bits >> 16 & 0x8000U))};
}

// Calls `visit` with a value of the storage type of `dtype`, which is bf16, fp16 or fp32.
template <class Visit>
auto with_float_element(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

}  // namespace tilesieve
