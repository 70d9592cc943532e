#include "gemm/api/scales.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "core/dtype.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilesieve::gemm {
namespace {

constexpr int kBlockRowShift = 7;
static_assert(1 << kBlockRowShift == kStepDepth);

struct Extents {
  std::int64_t rows;
  std::int64_t columns;
};

Extents extents_for(Scaling scaling, Named operand) {
  const std::int64_t steps = ceil_div<std::int64_t>(operand.columns(), kStepDepth);
  switch (scaling) {
    case Scaling::kTensor:
      return {1, 1};
    case Scaling::kRow:
      return {operand.rows(), 1};
    case Scaling::kGroup:
      return {operand.rows(), steps};
    default:
      return {ceil_div<std::int64_t>(operand.rows(), kStepDepth), steps};
  }
}

// `scale` is [..., rows, columns]. Its leading axes broadcast against the operand's, or its rows
// run through the whole batch.
std::optional<ScaleLayout> fit(const TensorView& scale, Scaling scaling, Named operand) {
  const Extents wanted = extents_for(scaling, operand);
  const int leading = operand.view.rank - 2;
  const int missing = operand.view.rank - scale.rank;
  if (scale.rank < 2 || missing < 0 || scale.shape[scale.rank - 1] != wanted.columns) return {};
  const std::int64_t rows = scale.shape[scale.rank - 2];
  const std::int64_t row_stride = scale.strides[scale.rank - 2];
  ScaleLayout layout{
      .scaling = scaling,
      .numbers = {.data = scale.data,
                  .dtype = scale.dtype,
                  .row_shift = scaling == Scaling::kBlock ? kBlockRowShift : 0,
                  .row_stride = wanted.rows > 1 ? row_stride : 0,
                  .step_stride = wanted.columns > 1 ? scale.strides[scale.rank - 1] : 0},
      .varies_along_k = wanted.columns > 1};
  if (rows == wanted.rows) {
    for (int axis = missing; axis < leading; ++axis) {
      const std::int64_t extent = scale.shape[axis - missing];
      if (extent != 1 && extent != operand.view.shape[axis]) return {};
      if (extent != 1) layout.leading_strides[axis] = scale.strides[axis - missing];
    }
  } else {
    std::int64_t all_rows = wanted.rows;
    for (int axis = leading - 1; axis >= 0; all_rows *= operand.view.shape[axis--]) {
      layout.leading_strides[axis] = all_rows * row_stride;
    }
    const bool has_rows = scaling == Scaling::kRow || scaling == Scaling::kGroup;
    if (!has_rows || scale.rank != 2 || rows != all_rows) return {};
  }
  if (element_count(scale) == 0) layout.numbers = kOnes;
  return layout;
}

std::string describe(Scaling scaling, Named operand) {
  const auto [rows, columns] = extents_for(scaling, operand);
  std::string text =
      scaling == Scaling::kTensor ? "one value" : shape_text(std::array{rows, columns});
  if (scaling == Scaling::kRow) text += " or " + shape_text(std::array{rows});
  return text.append(" (").append(name_of(scaling)).append(")");
}

}  // namespace

Matrix Named::matrix() const {
  return {view.data, view.dtype, 0, view.strides[view.rank - 2],
          columns() > 1 ? view.strides[view.rank - 1] : 1};
}

void require_matrices(Named matrices) {
  const auto& [view, name] = matrices;
  require_well_formed(view, name);
  if (view.rank < 2) fail_value(name, " must have at least 2 axes, got shape ", shape_text(view));
  if (*std::max_element(view.shape.begin(), view.shape.begin() + view.rank) > kMaxLength) {
    fail_value(name, " has shape ", shape_text(view), "; lengths up to ", kMaxLength,
               " are accepted");
  }
}

void require_float8(Named tensor) {
  if (is_float8(tensor.view.dtype)) return;
  fail_type(tensor.name, " must be float8_e4m3fn or float8_e5m2, got ", tensor.view.dtype);
}

void require_wide_float(Named tensor) {
  if (is_wide_float(tensor.view.dtype)) return;
  fail_type(tensor.name, " must be float32, bfloat16 or float16, got ", tensor.view.dtype);
}

void require_numbers(Named numbers, Named beside) {
  require_well_formed(numbers.view, numbers.name);
  require_wide_float(numbers);
  require_device(numbers.view, numbers.name, beside.view.device, beside.name);
}

void require_memory(const fp8::Scale& scale, std::string_view name) {
  if (const auto* tensor = std::get_if<TensorView>(&scale)) require_readable(*tensor, name);
}

ScaleLayout read_scale(const fp8::Scale& scale, std::string_view name, Named operand,
                       std::initializer_list<Scaling> accepted, std::string_view advice) {
  const bool takes_one_value = std::ranges::count(accepted, Scaling::kTensor) != 0;
  const auto* tensor = std::get_if<TensorView>(&scale);
  if (tensor == nullptr) {
    const float number = std::get<float>(scale);
    if (!std::isfinite(number)) fail_value(name, " must be finite in float32, got ", number);
    if (takes_one_value) return {.numbers = {.constant = number}};
  } else {
    require_numbers({*tensor, name}, operand);
    if (takes_one_value && element_count(*tensor) == 1) {
      return {.numbers = {.data = tensor->data, .dtype = tensor->dtype}};
    }
    for (const Scaling scaling : accepted) {
      if (const auto layout = fit(*tensor, scaling, operand)) return *layout;
    }
    // Row scales may lack their last axis.
    if (std::ranges::count(accepted, Scaling::kRow) != 0 && tensor->rank < operand.view.rank) {
      const TensorView column = with_new_axis(*tensor, tensor->rank);
      if (const auto layout = fit(column, Scaling::kRow, operand)) return *layout;
    }
  }
  std::string shapes;
  for (const Scaling scaling : accepted) {
    shapes += (shapes.empty() ? "" : ", ") + describe(scaling, operand);
  }
  fail_value(name, tensor != nullptr ? " has shape " + shape_text(*tensor) : " is a number",
             "; for ", operand.name, " of shape ", shape_text(operand.view),
             " the accepted shapes are: ", shapes,
             operand.view.rank > 2 ? "; each may have the batch axes in front" : "", advice);
}

std::string_view name_of(Scaling scaling) {
  static constexpr std::array<std::string_view, 4> kNames{"tensor", "row", "group", "block"};
  const auto index = static_cast<std::size_t>(scaling);
  if (index >= kNames.size()) fail_value("scaling ", index, " is not a member of Scaling");
  return kNames[index];
}

}  // namespace tilesieve::gemm
