// A caller's tensor of any dtype and strides, read as integers by the host or by a kernel.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// Indexed [batch, head, key, column]. An axis that the tensor lacks has a stride of 0.
struct Integers {
  const void* data = nullptr;
  DType dtype = DType::kInt32;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t key_stride = 0;
  std::int64_t column_stride = 0;

  // A floating-point value comes as the bits of its magnitude, which only tell zero from the rest.
  [[nodiscard]] TS_HOST_DEVICE std::int64_t at(int batch, int head, int key, int column = 0) const {
    const std::int64_t offset =
        batch * batch_stride + head * head_stride + key * key_stride + column * column_stride;
    switch (dtype) {
      case DType::kInt32:
        return load<std::int32_t>(offset);
      case DType::kInt64:
        return load<std::int64_t>(offset);
      case DType::kInt16:
        return load<std::int16_t>(offset);
      case DType::kInt8:
        return load<std::int8_t>(offset);
      case DType::kBFloat16:
      case DType::kFloat16:
        return load<std::int16_t>(offset) & INT16_MAX;
      case DType::kFloat32:
        return load<std::int32_t>(offset) & INT32_MAX;
      case DType::kFloat64:
        return load<std::int64_t>(offset) & INT64_MAX;
      default:
        return load<std::uint8_t>(offset);
    }
  }

 private:
  template <class T>
  [[nodiscard]] TS_HOST_DEVICE T load(std::int64_t offset) const {
    return hw::load_constant(static_cast<const T*>(data) + offset);
  }
};

}  // namespace tilesieve::mask
