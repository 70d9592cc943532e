// Single elements of any dtype, and the activations, on the host.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/float8.hpp"
#include "gemm/api/scales.hpp"

namespace tilesieve::gemm::cpu {

inline float load_element(const void* data, DType dtype, std::int64_t index) {
  const auto load = [&]<class Element>(Element) {
    return to_float(static_cast<const Element*>(data)[index]);
  };
  return is_float8(dtype) ? with_float8_element(dtype, load) : with_float_element(dtype, load);
}

inline void store_element(void* data, DType dtype, std::int64_t index, float value) {
  if (is_float8(dtype)) {
    return with_float8_element(dtype, [&]<class Format>(Format) {
      static_cast<Format*>(data)[index] = to_float8<Format>(value);
    });
  }
  with_float_element(dtype, [&]<class Element>(Element) {
    static_cast<Element*>(data)[index] = from_float<Element>(value);
  });
}

inline float number_at(const Numbers& numbers, int batch, int row, int step = 0) {
  if (numbers.data == nullptr) return numbers.constant;
  return load_element(numbers.data, numbers.dtype, numbers.index(batch, row, step));
}

template <class Real>
Real activate(Activation activation, Real x) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<Real>);
    case Activation::kGeluTanh: {
      constexpr Real kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
      return x / (1 + std::exp(-kSlope * x * (1 + Real{0.044715F} * x * x)));
    }
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

}  // namespace tilesieve::gemm::cpu
