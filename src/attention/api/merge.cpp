#include <algorithm>
#include <string>
#include <utility>

#include "attention/api/backend_ops.hpp"
#include "attention/api/serving_arguments.hpp"
#include "attention/api/staging.hpp"
#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "tilesieve/serving.hpp"

namespace tilesieve {
namespace {

void require_extents(const TensorView& view, const std::string& name, const TensorView& model) {
  require_device(view, name, model.device, "outs[0]");
  if (view.rank != model.rank ||
      !std::equal(view.shape.begin(), view.shape.begin() + view.rank, model.shape.begin())) {
    fail_value(name, " must have shape ", shape_text(model), ", got ", shape_text(view));
  }
}

// `suffix` turns "out" and "lse" into the arguments' names.
attn::MergeProblem::Part checked_part(const AttentionResult& part, const std::string& suffix,
                                      TensorView model,
                                      void (*require)(const TensorView&, std::string_view)) {
  const std::string out = "out" + suffix;
  const std::string lse = "lse" + suffix;
  attn::require_floats(part.out, out.c_str());
  require_extents(part.out, out, model);
  --model.rank;
  std::swap(model.shape[model.rank - 2], model.shape[model.rank - 1]);
  require_dtype(part.lse, lse, DType::kFloat32);
  require_extents(part.lse, lse, model);
  require(part.out, out);
  require(part.lse, lse);
  return {attn::strided(part.out), attn::strided(part.lse)};
}

}  // namespace

void merge(std::span<const AttentionResult> parts, const AttentionResult& merged, Backend backend,
           Stream stream) {
  if (parts.empty() || parts.size() > kMostMergedParts) {
    fail_value("merge takes from 1 to ", kMostMergedParts, " parts, got ", parts.size());
  }
  const TensorView& first = parts[0].out;
  attn::require_axes(first, "outs[0]", first.rank == 3 ? 3 : 4,
                     "[batch, rows, heads, value_dim] or [rows, heads, value_dim]");
  if (first.shape[first.rank - 1] > INT32_MAX / 2) {
    fail_value("outs[0] must have fewer than 2^30 channels, got shape ", shape_text(first));
  }
  attn::MergeProblem problem{};
  for (const AttentionResult& part : parts) {
    const std::string suffix = "s[" + std::to_string(problem.count) + "]";
    problem.parts[problem.count++] = checked_part(part, suffix, first, require_readable);
  }
  problem.merged = checked_part(merged, "", first, require_writable);
  const attn::BackendOps& ops = attn::ops_of(choose_backend(backend, first.device));
  const DeviceGuard guard(first.device);
  if (is_gpu(first.device)) raise_late_errors();
  if (element_count(merged.lse) > 0) ops.serving.merge(problem, stream);
}

}  // namespace tilesieve
