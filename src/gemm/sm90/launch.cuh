// Turns a problem and a schedule into a launch of one variant.
#pragma once

#include <cstddef>
#include <utility>

#include "gemm/sm90/kernels.hpp"
#include "gemm/sm90/narrow_kernel.cuh"
#include "gemm/sm90/variants.hpp"
#include "gemm/sm90/wide_kernel.cuh"

namespace tilesieve::gemm::sm90 {

inline hw::TensorMap map_of(const Matrix& matrix, int batch, int rows, int columns, int box_rows,
                            bool wide_fetch = false) {
  const int bytes = size_of(matrix.dtype);
  return hw::make_tensor_map({
      .data = matrix.data,
      .element_bytes = bytes,
      .rank = 3,
      .extents = {columns, rows, matrix.batch_stride == 0 ? 1 : batch},
      .byte_strides = {0, matrix.row_stride * bytes, matrix.batch_stride * bytes},
      .box = {128 / bytes, box_rows, 1},
      .swizzle = hw::Swizzle::k128Bytes,
      .fetch_256_bytes = wide_fetch,
  });
}

inline Params make_params(const Problem& problem, const Variant& variant,
                          const Schedule& schedule) {
  const int width = problem.gated ? variant.channels / 2 : variant.channels;
  const int out_bytes = size_of(problem.out.dtype);
  Params params{
      .problem = problem,
      .schedule = schedule,
      .smooth_gate = SmoothGate(problem.activation),
      .steps = problem.steps(),
      .tiles_m = ceil_div(problem.m, variant.tokens * schedule.cluster_m),
      .tiles_n = ceil_div(problem.n, width * schedule.cluster_n),
      .token_box = variant.tokens / schedule.cluster_n,
      .channel_box = min_of(width, variant.channels / schedule.cluster_m),
      .stores_panels = variant.layout == Layout::kWide && out_bytes == 2 && problem.n % 8 == 0 &&
                       problem.out.row_stride > 0 && problem.out.batch_stride >= 0 &&
                       problem.out.rows_are_aligned(16),
      .stores_quads = problem.out.rows_are_aligned(4 * out_bytes),
  };
  params.schedule.band = min_of(schedule.band, params.tiles_m);
  const auto map_operand = [&](const Operand& operand, int rows, int box_rows) {
    return map_of(operand.matrix, problem.batch, rows, problem.k, box_rows,
                  (schedule.knobs & 8) != 0);
  };
  params.tokens = map_operand(problem.a, problem.m, params.token_box);
  params.channels[0] = map_operand(problem.b, problem.n, params.channel_box);
  if (problem.gated) params.channels[1] = map_operand(problem.up, problem.n, params.channel_box);
  if (params.stores_panels) {
    params.out_panels =
        map_of(problem.out, problem.batch, problem.m, problem.n, StagedPanel::kRows);
  }
  return params;
}

template <Variant kVariant>
void launch_variant(const Problem& problem, const Schedule& schedule, Stream stream) {
  const Params params = make_params(problem, kVariant, schedule);
  const int tiles = params.tiles_m * params.tiles_n * problem.batch;
  const bool early = (schedule.knobs & 16) == 0;
  if constexpr (kVariant.layout == Layout::kWide) {
    using Kernel = WideKernel<kVariant>;
    const int blocks = schedule.cluster_m * schedule.cluster_n;
    const int clusters = min_of(tiles, hw::resident_clusters<Kernel>(blocks));
    hw::launch<Kernel>(clusters * blocks, params, stream, {blocks, early});
  } else {
    hw::launch<NarrowKernel<kVariant>>(tiles * schedule.splits, params, stream,
                                       {schedule.splits, early});
  }
}

template <Summation kSummation>
void launch_product(const Problem& problem, int variant, const Schedule& schedule, Stream stream) {
  const auto launch_if_chosen = [&]<std::size_t kIndex>() {
    if constexpr (kVariants[kIndex].summation == kSummation) {
      if (variant == kIndex) launch_variant<kVariants[kIndex]>(problem, schedule, stream);
    }
  };
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    (launch_if_chosen.template operator()<kIndex>(), ...);
  }(std::make_index_sequence<kVariants.size()>());
}

}  // namespace tilesieve::gemm::sm90
