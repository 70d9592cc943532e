// A tensor in any layout, as both the host and kernels read it.
#pragma once

#include <cstdint>

#include "core/float16.hpp"
#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "hw/types.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::attn {

// Four axes of bf16, fp16 or fp32.
struct Strided {
  using Index = hw::Array<std::int64_t, 4>;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Index shape{};
  Index strides{};

  template <class Element>
  [[nodiscard]] TS_HOST_DEVICE Element* at(const Index& index) const {
    return static_cast<Element*>(data) + index[0] * strides[0] + index[1] * strides[1] +
           index[2] * strides[2] + index[3] * strides[3];
  }
  [[nodiscard]] TS_HOST_DEVICE bool holds(const Index& index) const {
    return index[0] < shape[0] && index[1] < shape[1] && index[2] < shape[2] && index[3] < shape[3];
  }

  [[nodiscard]] TS_HOST_DEVICE float read(const Index& index) const {
    if (dtype == DType::kBFloat16) return to_float(hw::load_constant(at<BFloat16>(index)));
    if (dtype == DType::kFloat16) return to_float(hw::load_constant(at<Float16>(index)));
    return hw::load_constant(at<float>(index));
  }

  // Calls store(address, value) with both in the tensor's dtype.
  template <class Store>
  TS_HOST_DEVICE void write(const Index& index, float value, Store store) const {
    if (dtype == DType::kBFloat16) {
      store(at<BFloat16>(index), from_float<BFloat16>(value));
    } else if (dtype == DType::kFloat16) {
      store(at<Float16>(index), from_float<Float16>(value));
    } else {
      store(at<float>(index), value);
    }
  }
};

}  // namespace tilesieve::attn
