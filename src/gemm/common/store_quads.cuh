// The store that serves every dtype and stride of the output.
#pragma once

#include <cstdint>

#include "gemm/common/numbers.cuh"
#include "gemm/common/params.cuh"

namespace tilesieve::gemm {

// The same four columns of several rows.
template <int kRows>
using Quads = hw::Array<float, 4 * kRows, alignof(Quad)>;

// Evenly spaced rows. Those from `end` on are left out.
struct Rows {
  int first;
  int stride;
  int end;

  [[nodiscard]] TS_DEVICE int operator[](int i) const { return first + i * stride; }
  [[nodiscard]] TS_DEVICE bool has(int i) const { return (*this)[i] < end; }
};

TS_DEVICE std::uint32_t pack_16_bits(DType dtype, float low, float high) {
  return dtype == DType::kBFloat16 ? hw::pack<BFloat16>(low, high) : hw::pack<Float16>(low, high);
}

// pack(i) gives the four Elements of row i.
template <class Element, int kRows, class Pack>
TS_DEVICE void store_packed(const ProductParams& params, int batch, Rows tokens, int channel,
                            Pack pack) {
  using Elements = hw::Vector<Element, 4>;
  const Matrix& out = params.problem.out;
  const int count = params.problem.n - channel;
  Element* row = static_cast<Element*>(out.data) + out.index(batch, tokens.first, channel);
  const std::int64_t stride = tokens.stride * out.row_stride;
  if (params.stores_quads && count >= 4) {
    TS_UNROLL
    for (int i = 0; i < kRows; ++i, row += stride) {
      if (tokens.has(i)) hw::store_global(reinterpret_cast<decltype(pack(i))*>(row), pack(i));
    }
    return;
  }
  TS_UNROLL
  for (int i = 0; i < kRows; ++i, row += stride) {
    const auto elements = __builtin_bit_cast(Elements, pack(i));
    TS_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (tokens.has(i) && j < count) hw::store_global(row + j * out.column_stride, elements[j]);
    }
  }
}

// Stores the columns that lie inside the output. `channel` is a multiple of 4.
template <int kRows>
TS_DEVICE void store_quads(const ProductParams& params, int batch, Rows tokens, int channel,
                           const Quads<kRows>& y, float inverse_out_scale) {
  const DType dtype = params.problem.out.dtype;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) {
    store_packed<std::uint16_t, kRows>(params, batch, tokens, channel, [&](int i) {
      return hw::Vector<std::uint32_t, 2>{pack_16_bits(dtype, y[4 * i], y[4 * i + 1]),
                                          pack_16_bits(dtype, y[4 * i + 2], y[4 * i + 3])};
    });
  } else if (dtype == DType::kFloat32) {
    store_packed<float, kRows>(params, batch, tokens, channel, [&](int i) {
      return Quad{y[4 * i], y[4 * i + 1], y[4 * i + 2], y[4 * i + 3]};
    });
  } else {
    const auto pair = [&](int first) -> std::uint32_t {
      const float low = y[first] * inverse_out_scale;
      const float high = y[first + 1] * inverse_out_scale;
      return dtype == DType::kFloat8E4M3 ? hw::pack_fp8<Float8E4M3>(low, high)
                                         : hw::pack_fp8<Float8E5M2>(low, high);
    };
    store_packed<std::uint8_t, kRows>(params, batch, tokens, channel,
                                      [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; });
  }
}

}  // namespace tilesieve::gemm
