// The store that serves every dtype and stride of the output.
#pragma once

#include <cstdint>

#include "gemm/sm90/block.cuh"

namespace tilesieve::gemm::sm90 {

// Four neighbours in a row of the output.
using Quad = hw::Vector<float, 4>;

TS_DEVICE std::uint32_t pack_16_bits(DType dtype, float low, float high) {
  return dtype == DType::kBFloat16 ? hw::pack<BFloat16>(low, high) : hw::pack<Float16>(low, high);
}

// `packed` is four Elements.
template <class Element, class Packed>
TS_DEVICE void store_elements(const Params& params, std::int64_t offset, int count,
                              const Packed& packed) {
  using Elements = hw::Vector<Element, 4>;
  const Matrix& out = params.problem.out;
  Element* first = static_cast<Element*>(out.data) + offset;
  if (params.stores_quads && count >= 4) {
    return hw::store_global(reinterpret_cast<Packed*>(first), packed);
  }
  const auto elements = __builtin_bit_cast(Elements, packed);
  TS_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i < count) hw::store_global(first + i * out.column_stride, elements[i]);
  }
}

// Stores what lies inside the output. `channel` is a multiple of 4.
TS_DEVICE void store_quad(const Params& params, int batch, int token, int channel, Quad y,
                          float inverse_out_scale) {
  const Matrix& out = params.problem.out;
  const int count = params.problem.n - channel;
  if (token >= params.problem.m || count <= 0) return;
  const std::int64_t offset = out.index(batch, token, channel);
  if (out.dtype == DType::kBFloat16 || out.dtype == DType::kFloat16) {
    const hw::Vector<std::uint32_t, 2> packed{pack_16_bits(out.dtype, y[0], y[1]),
                                              pack_16_bits(out.dtype, y[2], y[3])};
    store_elements<std::uint16_t>(params, offset, count, packed);
  } else if (out.dtype == DType::kFloat32) {
    store_elements<float>(params, offset, count, y);
  } else {
    const auto pack = [&](int first) -> std::uint32_t {
      const float low = y[first] * inverse_out_scale;
      const float high = y[first + 1] * inverse_out_scale;
      return out.dtype == DType::kFloat8E4M3 ? hw::pack_fp8<Float8E4M3>(low, high)
                                             : hw::pack_fp8<Float8E5M2>(low, high);
    };
    store_elements<std::uint8_t>(params, offset, count, pack(0) | pack(2) << 16);
  }
}

}  // namespace tilesieve::gemm::sm90
