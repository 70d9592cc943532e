// Checks the arguments of `quantize`, and cuts the work into passes for a back end.
#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/float8.hpp"
#include "core/sim_library.hpp"
#include "core/views.hpp"
#include "gemm/api/product.hpp"
#include "gemm/api/scales.hpp"
#include "gemm/axes.hpp"

namespace tilesieve::gemm {
namespace {

// A region of this size suits one block of a kernel, or one task of a thread.
constexpr int kRegionElements = 16384;
// Up to here, one block finds a tensor's scale sooner than three launches would.
constexpr int kLargestSingleRegion = 2 * kRegionElements;
constexpr std::int64_t kMaxRegionsInWorkspace = std::int64_t{1} << 22;

enum Walked : std::size_t { kX, kOut, kScale, kWalkedCount };

struct Passes {
  const Engine* engine;
  std::vector<Quantization> passes;
  std::size_t workspace_bytes = 0;
};

ScaleLayout check(const fp8::QuantizeTensors& tensors, const fp8::QuantizeOptions& options) {
  const Named x{tensors.x, "x"};
  require_matrices(x);
  require_wide_float(x);
  require_matrices({tensors.out, "out"});
  require_float8({tensors.out, "out"});
  require_device(tensors.out, "out", x.view.device, x.name);
  if (tensors.out.rank != x.view.rank ||
      !std::equal(x.view.shape.begin(), x.view.shape.begin() + x.view.rank,
                  tensors.out.shape.begin())) {
    fail_value("out must have shape ", shape_text(x.view), ", got ", shape_text(tensors.out));
  }
  name_of(options.scaling);
  const auto* tensor = std::get_if<TensorView>(&tensors.scale);
  if (options.scale_is_given) {
    if (tensor == nullptr && std::get<float>(tensors.scale) == 0) fail_value("scale must not be 0");
    if (options.scaling != Scaling::kTensor) {
      return read_scale(tensors.scale, "scale", x, {Scaling::kTensor, options.scaling});
    }
    return read_scale(tensors.scale, "scale", x, {Scaling::kTensor});
  }
  if (tensor == nullptr) fail_value("scale must be a tensor to write to, unless scale_is_given");
  const ScaleLayout layout = read_scale(tensors.scale, "scale", x, {options.scaling});
  require_dtype(*tensor, "scale", DType::kFloat32);
  if (options.scaling == Scaling::kTensor && element_count(*tensor) != 1) {
    fail_value("scale must be one value, got shape ", shape_text(*tensor));
  }
  for (int axis = 0; options.scaling != Scaling::kTensor && axis < x.view.rank - 2; ++axis) {
    if (x.view.shape[axis] > 1 && layout.leading_strides[axis] == 0 && element_count(x.view) > 0) {
      fail_value("scale is written, so it needs the batch axes of x, ", shape_text(x.view),
                 "; got shape ", shape_text(*tensor));
    }
  }
  return layout;
}

void choose_regions(Quantization& pass, Scaling scaling) {
  const bool whole_rows = scaling == Scaling::kTensor || scaling == Scaling::kRow;
  pass.region_columns = whole_rows ? std::max(pass.k, 1) : kStepDepth;
  pass.region_rows = scaling == Scaling::kBlock ? kStepDepth : 1;
  if (scaling == Scaling::kTensor) {
    // A kernel gives each row a power of two of threads.
    const auto width = static_cast<int>(std::bit_ceil<unsigned>(pass.region_columns));
    pass.region_rows = std::clamp(kRegionElements / width, 1, pass.rows);
  }
}

// One pass notes each region's largest magnitude, a second reduces those, and a third converts.
void find_tensor_scale_first(Passes& plan, void* workspace) {
  const std::vector<Quantization> conversions = std::exchange(plan.passes, {});
  std::int64_t regions = 0;
  for (Quantization pass : conversions) {
    const std::int64_t allowed = kMaxRegionsInWorkspace / std::ssize(conversions) / pass.batch;
    pass.region_rows =
        std::max(pass.region_rows, ceil_div<int>(pass.rows, std::max<std::int64_t>(allowed, 1)));
    const int per_matrix = pass.regions_down();
    pass.out = {};
    pass.limit = 0;
    pass.scale =
        advanced(Numbers{.data = workspace, .batch_stride = per_matrix, .row_stride = 1}, regions);
    plan.passes.push_back(pass);
    regions += std::int64_t{pass.batch} * per_matrix;
  }
  plan.workspace_bytes = regions * sizeof(float);
  plan.passes.push_back({.rows = 1,
                         .k = static_cast<int>(regions),
                         .region_columns = static_cast<int>(regions),
                         .x = {workspace, DType::kFloat32},
                         .scale = conversions[0].scale,
                         .limit = conversions[0].limit});
  for (Quantization pass : conversions) {
    pass.scale_is_given = true;
    plan.passes.push_back(pass);
  }
}

Passes plan_passes(const fp8::QuantizeTensors& tensors, const fp8::QuantizeOptions& options,
                   void* workspace) {
  const ScaleLayout scale = check(tensors, options);
  const Named x{tensors.x, "x"};
  const Named out{tensors.out, "out"};
  const Backend backend = choose_backend(options.backend, x.view.device, kFp8Needs);
  if (backend == Backend::kSim) {
    require_simulable(static_cast<double>(element_count(x.view)) / kRegionElements,
                      "x of shape " + shape_text(x.view));
  }
  Passes plan{&engine_for(backend, x.view.device)};
  const bool finds_tensor_scale = scale.scaling == Scaling::kTensor && !options.scale_is_given;
  const float limit = with_float8_element(
      out.view.dtype, []<class Format>(Format) { return kLargestFloat8<Format>; });
  if (element_count(x.view) == 0) {
    // Nothing to convert, but a tensor, or a row without columns, still gets its scale of 1.
    if (options.scale_is_given || scale.numbers.data == nullptr) return plan;
    if (finds_tensor_scale) {
      plan.passes.push_back({.rows = 1, .region_columns = 1, .scale = scale.numbers, .limit = 1});
      return plan;
    }
    if (std::count(x.view.shape.begin(), x.view.shape.begin() + x.view.rank - 1, 0) > 0)
      return plan;
  }

  std::vector<Axis<kWalkedCount>> leading;
  leading.reserve(x.view.rank - 2);
  for (int i = 0; i < x.view.rank - 2; ++i) {
    leading.push_back(
        {x.view.shape[i], {x.view.strides[i], out.view.strides[i], scale.leading_strides[i]}});
  }
  const Axis<kWalkedCount> rows{
      x.rows(), {x.matrix().row_stride, out.matrix().row_stride, scale.numbers.row_stride}};
  const auto folded = fold_axes(leading, rows, [&](const Axis<kWalkedCount>& axis) {
    return scale.scaling == Scaling::kTensor ? axis.strides[kScale] == 0
                                             : scale.scaling != Scaling::kBlock;
  });
  for (const auto& offsets : folded.launches) {
    const auto placed = [&](auto view, Walked walked) {
      view.batch_stride = folded.batch.strides[walked];
      view.row_stride = folded.rows.strides[walked];
      return advanced(view, offsets[walked]);
    };
    Quantization pass{.batch = static_cast<int>(folded.batch.extent),
                      .rows = static_cast<int>(folded.rows.extent),
                      .k = static_cast<int>(x.columns()),
                      .x = placed(x.matrix(), kX),
                      .out = placed(out.matrix(), kOut),
                      .scale = placed(scale.numbers, kScale),
                      .scale_is_given = options.scale_is_given,
                      .limit = limit};
    pass.scale.row_shift = 0;  // these scales are indexed by region
    choose_regions(pass, scale.scaling);
    plan.passes.push_back(pass);
  }

  if (!finds_tensor_scale) return plan;
  Quantization& first = plan.passes[0];
  if (element_count(x.view) <= kLargestSingleRegion && plan.passes.size() * first.batch == 1) {
    first.region_rows = first.rows;
  } else {
    find_tensor_scale_first(plan, workspace);
  }
  return plan;
}

}  // namespace

void quantize_for_product(const fp8::QuantizeTensors& tensors, const fp8::QuantizeOptions& options,
                          Workspace workspace, AllClear all_clear, Stream stream) {
  if (is_gpu(tensors.x.device)) raise_late_errors();
  Passes plan = plan_passes(tensors, options, workspace.data);
  require_readable(tensors.x, "x");
  require_writable(tensors.out, "out");
  require_memory(tensors.scale, "scale");
  if (!options.scale_is_given) require_writable(std::get<TensorView>(tensors.scale), "scale");
  require_workspace(workspace, plan.workspace_bytes);
  const DeviceGuard guard(tensors.x.device);
  if (!plan.passes.empty()) plan.passes.back().all_clear = all_clear;
  for (const Quantization& pass : plan.passes) plan.engine->quantize(pass, stream);
}

}  // namespace tilesieve::gemm

namespace tilesieve::fp8 {

std::size_t quantize_workspace(const QuantizeTensors& tensors, const QuantizeOptions& options) {
  return gemm::plan_passes(tensors, options, nullptr).workspace_bytes;
}

void quantize(const QuantizeTensors& tensors, const QuantizeOptions& options, Workspace workspace,
              Stream stream) {
  gemm::quantize_for_product(tensors, options, workspace, {}, stream);
}

}  // namespace tilesieve::fp8
