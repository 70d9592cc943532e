// One half of a paged cache, as the host and kernels read it.
#pragma once

#include <cstdint>

#include "attention/strided.hpp"
#include "core/dtype.hpp"
#include "core/portable.hpp"

namespace tilesieve::attn {

// What a cache's stored values are multiplied by.
struct HeadScales {
  float number = 1;
  Strided stored;  // [1, 1, 1, kv_heads], unless it has no data

  [[nodiscard]] TS_HOST_DEVICE float at(int head) const {
    return stored.data == nullptr ? number : stored.read({0, 0, 0, head});
  }
  static TS_HOST_DEVICE bool is_good(float scale) {
    return scale >= 0x1p-126F && scale <= 0x1.fffffeP127F;
  }
};

// Keys or values: [pages, page_size, kv_heads, channels], in the queries' dtype or in e4m3. A cache
// is too large to stage, so back ends read it at any alignment.
struct Pages {
  Strided tensor;
  HeadScales scales;
  bool is_aligned = false;  // every row starts and ends at a multiple of 16 bytes

  static Pages of(const Strided& tensor, const HeadScales& scales) {
    std::int64_t elements = tensor.shape[3];
    for (int axis = 0; axis < 3; ++axis)
      elements |= tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    return {tensor, scales,
            elements * size_of(tensor.dtype) % 16 == 0 &&
                reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0};
  }

  [[nodiscard]] TS_HOST_DEVICE bool is_fp8() const { return tensor.dtype == DType::kFloat8E4M3; }
  [[nodiscard]] TS_HOST_DEVICE int channels() const { return static_cast<int>(tensor.shape[3]); }
  [[nodiscard]] TS_HOST_DEVICE int row_bytes() const { return channels() * (is_fp8() ? 1 : 2); }
  // The panels of a 16-bit tile that 128 stored bytes fill.
  [[nodiscard]] TS_HOST_DEVICE int panels_apart() const { return is_fp8() ? 2 : 1; }

  // As in latent attention.
  [[nodiscard]] bool lies_in(const Pages& keys) const {
    for (int axis = 0; axis < 3; ++axis) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] != keys.tensor.strides[axis]) return false;
    }
    return tensor.data == keys.tensor.data && channels() <= keys.channels();
  }
};

}  // namespace tilesieve::attn
