#include "gemm/api/routing.hpp"

#include <string>

#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/late_errors.hpp"
#include "core/views.hpp"

namespace tilesieve::gemm {
namespace {

std::string explain_offset(const LateError& error) {
  using std::to_string;
  return "offsets[" + to_string(error.index) + "] is " + to_string(error.value) +
         "; it must be from " + to_string(error.previous) +
         ", where that expert's rows begin, to " + to_string(error.limit) + ", the rows of a";
}

}  // namespace

void require_experts(Named weights, Named a) {
  const auto& [view, name] = weights;
  if (a.view.rank != 2) {
    fail_value("a must be [M, K] in a grouped product, got shape ", shape_text(a.view));
  }
  if (view.rank != 3 || weights.columns() != a.columns()) {
    fail_value(name, " has shape ", shape_text(view), " and a has shape ", shape_text(a.view), "; ",
               name, " must be [E, N, ", a.columns(), "]: a linear layer's weight for each expert");
  }
  if (view.shape[0] < 1 || view.shape[0] > kMaxExperts) {
    fail_value(name, " has ", view.shape[0], " experts; 1 to ", kMaxExperts, " are accepted");
  }
}

void require_offsets(const TensorView& offsets, Named weights, Named a) {
  require_well_formed(offsets, "offsets");
  require_dtype(offsets, "offsets", DType::kInt32);
  require_device(offsets, "offsets", a.view.device, a.name);
  if (offsets.rank != 1 || offsets.shape[0] != weights.view.shape[0]) {
    fail_value("offsets must have shape [", weights.view.shape[0], "], where the rows of each of ",
               weights.name, "'s experts end, with no leading 0; got ", shape_text(offsets));
  }
}

fp8::Scale with_axes_of_experts(const fp8::Scale& scale, std::string_view name, Named weights) {
  const auto* given = std::get_if<TensorView>(&scale);
  if (given == nullptr) return scale;
  require_well_formed(*given, name);
  if (element_count(*given) == 1) return scale;
  if (given->shape[0] != weights.view.shape[0]) {
    fail_value(name, " has shape ", shape_text(*given), "; for ", weights.name, " of shape ",
               shape_text(weights.view), " it must be one value, or have the ",
               weights.view.shape[0], " experts as its first axis");
  }
  TensorView padded = *given;
  while (padded.rank < 3) padded = with_new_axis(padded, padded.rank);
  return padded;
}

Routing read_routing(const TensorView& offsets, std::int64_t m) {
  Routing routing{static_cast<const std::int32_t*>(offsets.data), offsets.strides[0]};
  if constexpr (kHasCuda) {
    if (is_gpu(offsets.device)) {
      routing.slot = late_error_slot();
      routing.explain = explain_offset;
      return routing;
    }
  }
  std::int64_t start = 0;
  for (std::int64_t expert = 0; expert < offsets.shape[0]; ++expert) {
    const std::int64_t end = routing.ends[expert * routing.stride];
    if (end < start || end > m) {
      fail_value(explain_offset({explain_offset, "offsets", expert, end, start, m}));
    }
    start = end;
  }
  return routing;
}

}  // namespace tilesieve::gemm
