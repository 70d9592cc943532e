// Reads scales and biases of any dtype and strides in a kernel.
#pragma once

#include <cstdint>

#include "gemm/problem.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

using Quad = hw::Vector<float, 4>;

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

// As the quantizer writes them, where K is a multiple of 512.
TS_DEVICE bool are_whole_quads(const Numbers& numbers, const float* first, int steps) {
  return numbers.step_stride == 1 && numbers.row_stride % 4 == 0 && steps % 4 == 0 &&
         reinterpret_cast<std::uintptr_t>(first) % sizeof(Quad) == 0;
}

// Four steps from `first` on, of kRows rows that lie `pitch` rows apart. Past the first `rows` and
// `steps` they are zero, or the constant. No branch stands between the loads, so all are in flight
// at once.
template <int kRows>
TS_DEVICE hw::Array<Quad, kRows> load_quads(const Numbers& numbers, std::int64_t first, int pitch,
                                            int rows, int steps, hw::Site site = {}) {
  const std::int64_t stride = pitch * numbers.row_stride;
  hw::Array<Quad, kRows> quads;
  const auto load_each = [&]<class Element>(const Element* at, auto widen) {
    TS_UNROLL
    for (int row = 0; row < kRows; ++row, at += stride) {
      TS_UNROLL
      for (int step = 0; step < 4; ++step) {
        const bool exists = row < rows && step < steps;
        quads[row][step] =
            widen(exists ? hw::load_global(at + step * numbers.step_stride, site) : 0);
      }
    }
  };
  if (numbers.data == nullptr) {
    TS_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) quads[i / 4][i % 4] = numbers.constant;
  } else if (numbers.dtype != DType::kFloat32) {
    load_each(static_cast<const std::uint16_t*>(numbers.data) + first,
              [&](std::uint16_t bits) { return widen_16_bits(numbers.dtype, bits); });
  } else if (const float* at = static_cast<const float*>(numbers.data) + first;
             !are_whole_quads(numbers, at, steps)) {
    load_each(at, [](float value) { return value; });
  } else {
    TS_UNROLL
    for (int row = 0; row < kRows; ++row, at += stride) {
      const bool exists = row < rows && steps > 0;
      quads[row] = exists ? hw::load_global(reinterpret_cast<const Quad*>(at), site) : Quad{};
    }
  }
  return quads;
}

}  // namespace tilesieve::gemm
