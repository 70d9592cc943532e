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

TS_DEVICE float decode(const Numbers& numbers, std::uint32_t bits) {
  if (numbers.data == nullptr) return numbers.constant;
  if (numbers.dtype == DType::kFloat32) return __builtin_bit_cast(float, bits);
  return numbers.dtype == DType::kFloat16 ? hw::unpack<Float16>(bits)[0]
                                          : hw::unpack<BFloat16>(bits)[0];
}

TS_DEVICE float load_number(const Numbers& numbers, std::int64_t index, hw::Site site = {}) {
  return decode(numbers, fetch_bits(numbers, index, site));
}

}  // namespace tilesieve::gemm
