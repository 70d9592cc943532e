// Sizes and names of dtypes.
#pragma once

#include <iosfwd>
#include <string_view>

#include "core/portable.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve {

TS_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

// Booleans are not integers.
constexpr bool is_integer(DType dtype) { return dtype >= DType::kUInt8 && dtype <= DType::kInt64; }

// As PyTorch spells it: "bfloat16", "float8_e4m3fn", "int32".
std::string_view name_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

}  // namespace tilesieve
