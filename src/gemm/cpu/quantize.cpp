#include <algorithm>
#include <cmath>

#include "gemm/cpu/elements.hpp"
#include "gemm/cpu/kernels.hpp"

namespace tilesieve::gemm::cpu {
namespace {

template <class Element>
void quantize_region(const Quantization& work, int batch, int down, int across) {
  const auto for_each_element = [&](auto visit) {
    const int first_row = down * work.region_rows;
    const int first_column = across * work.region_columns;
    const int end_row = std::min(first_row + work.region_rows, work.rows);
    const int end_column = std::min(first_column + work.region_columns, work.k);
    const auto* x = static_cast<const Element*>(work.x.data);
    for (int row = first_row; row < end_row; ++row) {
      for (int column = first_column; column < end_column; ++column) {
        visit(to_float(x[work.x.index(batch, row, column)]), row, column);
      }
    }
  };
  if (!work.scale_is_given) {
    float largest = 0;
    for_each_element([&](float value, int /*row*/, int /*column*/) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    });
    store_element(const_cast<void*>(work.scale.data), DType::kFloat32,
                  work.scale.index(batch, down, across), scale_for(largest, work.limit));
  }
  if (work.out.data == nullptr) return;
  const float scale = number_at(work.scale, batch, down, across);
  with_float8_element(work.out.dtype, [&]<class Format>(Format) {
    auto* out = static_cast<Format*>(work.out.data);
    for_each_element([&](float value, int row, int column) {
      out[work.out.index(batch, row, column)] = to_float8<Format>(value / scale);
    });
  });
}

}  // namespace

void quantize(const Quantization& quantization) {
  const std::int64_t down = quantization.regions_down();
  const std::int64_t across = quantization.regions_across();
  const std::int64_t regions = quantization.batch * down * across;
  const auto run = with_float_element(
      quantization.x.dtype, []<class Element>(Element) { return &quantize_region<Element>; });
#pragma omp parallel for if (regions > 1)
  for (std::int64_t region = 0; region < regions; ++region) {
    run(quantization, static_cast<int>(region / across / down),
        static_cast<int>(region / across % down), static_cast<int>(region % across));
  }
}

}  // namespace tilesieve::gemm::cpu
