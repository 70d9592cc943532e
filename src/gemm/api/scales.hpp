// Tells how an operand is scaled from the shape of its scales, and checks the tensors around it.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "gemm/problem.hpp"

namespace tilesieve::gemm {

using fp8::Scaling;

// A tensor argument and what the caller calls it.
struct Named {
  const TensorView& view;
  std::string_view name;

  [[nodiscard]] std::int64_t rows() const { return view.shape[view.rank - 2]; }
  [[nodiscard]] std::int64_t columns() const { return view.shape[view.rank - 1]; }
  // The batch stride is left at 0.
  [[nodiscard]] Matrix matrix() const;
};

struct ScaleLayout {
  Scaling scaling = Scaling::kTensor;
  Numbers numbers;                                                   // with a batch stride of 0
  std::array<std::int64_t, TensorView::kMaxRank> leading_strides{};  // by the operand's axes
  bool varies_along_k = false;
};

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

constexpr bool is_wide_float(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

// [..., rows, columns], within the limits on lengths.
void require_matrices(Named matrices);
void require_float8(Named tensor);
void require_wide_float(Named tensor);

// Scales or biases: floats on the device of `beside`.
void require_numbers(Named numbers, Named beside);

// Checked apart from the rest, since a question about the workspace may come with no memory.
void require_memory(const fp8::Scale& scale, std::string_view name);

// The layout for the first of `accepted` that the scale's shape fits. If none does, the error lists
// their shapes and ends with `advice`.
ScaleLayout read_scale(const fp8::Scale& scale, std::string_view name, Named operand,
                       std::initializer_list<Scaling> accepted, std::string_view advice = {});

std::string_view name_of(Scaling scaling);

}  // namespace tilesieve::gemm
