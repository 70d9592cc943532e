// Reads scales and biases of any dtype and strides in a kernel.
#pragma once

#include <cstdint>

#include "gemm/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

// Fetching and decoding are apart, so that several fetches can be in flight at once.
TS_DEVICE std::uint32_t fetch_bits(const Numbers& numbers, std::int64_t index, hw::Site site = {}) {
  if (numbers.data == nullptr) return 0;
  if (numbers.dtype == DType::kFloat32) {
    return hw::load_global(static_cast<const std::uint32_t*>(numbers.data) + index, site);
  }
  return hw::load_global(static_cast<const std::uint16_t*>(numbers.data) + index, site);
}

TS_DEVICE float widen_16_bits(DType dtype, std::uint32_t bits) {
  const float half = hw::unpack<Float16>(bits)[0];
  return dtype == DType::kFloat16 ? half : hw::unpack<BFloat16>(bits)[0];
}

TS_DEVICE float decode(const Numbers& numbers, std::uint32_t bits) {
  if (numbers.data == nullptr) return numbers.constant;
  if (numbers.dtype == DType::kFloat32) return __builtin_bit_cast(float, bits);
  return widen_16_bits(numbers.dtype, bits);
}

TS_DEVICE float load_number(const Numbers& numbers, std::int64_t index, hw::Site site = {}) {
  return decode(numbers, fetch_bits(numbers, index, site));
}

// kCount numbers from `first` on, `stride` apart; those from `count` on are zero, or the constant.
// No branch stands between the loads, so all are in flight at once.
template <int kCount>
TS_DEVICE hw::Array<float, kCount> load_numbers(const Numbers& numbers, std::int64_t first,
                                                std::int64_t stride, int count,
                                                hw::Site site = {}) {
  hw::Array<float, kCount> values;
  const auto load_all = [&]<class Element>(const Element* at, auto widen) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i, at += stride)
      values[i] = widen(i < count ? hw::load_global(at, site) : 0);
  };
  if (numbers.data == nullptr) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = numbers.constant;
  } else if (numbers.dtype == DType::kFloat32) {
    load_all(static_cast<const float*>(numbers.data) + first, [](float value) { return value; });
  } else {
    load_all(static_cast<const std::uint16_t*>(numbers.data) + first,
             [&](std::uint16_t bits) { return widen_16_bits(numbers.dtype, bits); });
  }
  return values;
}

}  // namespace tilesieve::gemm
