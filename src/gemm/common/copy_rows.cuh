// Repacks an operand that a product cannot read as it is.
#pragma once

#include <cstdint>

#include "gemm/common/kernels.hpp"
#include "hw/for_each.cuh"

namespace tilesieve::gemm {

// Gathers four bytes. The parameter keeps apart what is compiled for each back end.
template <Backend>
struct CopyWord {
  static constexpr const char* kName = "fp8 copy rows";
  RowCopy copy;

  TS_DEVICE void operator()(std::int64_t word) const {
    const std::int64_t line = 4 * word / copy.to.row_stride;
    const auto column = static_cast<int>(4 * word - line * copy.to.row_stride);
    const std::int64_t first = copy.from.index(static_cast<int>(line / copy.rows),
                                               static_cast<int>(line % copy.rows), column);
    const auto* from = static_cast<const std::uint8_t*>(copy.from.data);
    std::uint32_t bytes = 0;
    TS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (column + i >= copy.columns) continue;
      bytes |= std::uint32_t{hw::load_global(from + first + i * copy.from.column_stride)} << 8 * i;
    }
    hw::store_global(static_cast<std::uint32_t*>(copy.to.data) + word, bytes);
  }
};

template <Backend kBackend>
void copy_rows(const RowCopy& copy, Stream stream) {
  hw::for_each(copy.to.row_stride / 4 * copy.rows * copy.batch, CopyWord<kBackend>{copy}, stream);
}

}  // namespace tilesieve::gemm
