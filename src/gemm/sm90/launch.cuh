// Turns a problem and a schedule into a launch of one variant.
#pragma once

#include "gemm/sm90/kernels.hpp"
#include "gemm/sm90/narrow_kernel.cuh"
#include "gemm/sm90/variants.hpp"
#include "gemm/sm90/wide_kernel.cuh"

namespace tilesieve::gemm::sm90 {

inline hw::TensorMap map_of(const Matrix& matrix, int batch, int rows, int columns, int box_rows) {
  const int bytes = size_of(matrix.dtype);
  return hw::make_tensor_map({
      .data = matrix.data,
      .element_bytes = bytes,
      .rank = 3,
      .extents = {columns, rows, matrix.batch_stride == 0 ? 1 : batch},
      .byte_strides = {0, matrix.row_stride * bytes, matrix.batch_stride * bytes},
      .box = {128 / bytes, box_rows, 1},
      .swizzle = hw::Swizzle::k128Bytes,
  });
}

inline bool tma_can_store(const Problem& problem) {
  const Matrix& out = problem.out;
  return size_of(out.dtype) == 2 && problem.n % 8 == 0 && out.rows_are_aligned(16) &&
         out.row_stride > 0 && out.batch_stride >= 0;
}

// What a block may fetch of the weights before its turn, in megabytes for all blocks together.
inline void plan_prefetch(Params& params, const Variant& variant) {
  constexpr double kPrefetch = 4;  // more than memory delivers between two kernels delays the loads
  constexpr double kWarmUp = 18;   // well within L2
  constexpr double kInFlight = 5;  // more would hold up the previous kernel
  constexpr double kAhead = 3;
  constexpr double kLead = 12;  // memory takes about as long for it as two kernels take to start
  const Problem& problem = params.problem;
  if (problem.grouped) return;  // the previous kernel is still finding out which experts to read
  const double step_bytes = static_cast<double>(problem.batch) * problem.n * kStepDepth *
                            (problem.gated ? 2 : 1) * params.schedule.splits;
  const auto steps = [&](double megabytes) {
    return static_cast<int>(min_of(megabytes * 1e6 / step_bytes + 0.5, 32.0));
  };
  if (variant.layout == Layout::kNarrow && params.schedule.warms_up) {
    params.warm_up_steps = steps(kWarmUp);
    params.steps_in_flight = steps(kInFlight);
    params.ahead_steps = steps(kAhead);
    params.lead_steps = steps(kLead);
  } else {
    params.prefetch_steps = steps(kPrefetch);
  }
}

inline BoxMaps maps_of(const Matrix& matrix, const Problem& problem, int rows, const Boxes& boxes) {
  BoxMaps maps{map_of(matrix, problem.batch, rows, problem.k, boxes.rows)};
  if (boxes.end_short())
    maps.last = map_of(matrix, problem.batch, rows, problem.k, boxes.last_rows);
  return maps;
}

inline Params make_params(const Problem& problem, const Variant& variant,
                          const Schedule& schedule) {
  Params params(problem, variant, schedule);
  plan_prefetch(params, variant);
  params.streams_weights =
      problem.m / (problem.grouped ? problem.batch : 1) <= params.order.tile_tokens;
  params.stores_panels = variant.layout == Layout::kWide && tma_can_store(problem);
  if (!variant.quantizes) {
    const auto boxes = problem.grouped ? Boxes::anywhere_in : Boxes::over;
    params.token_boxes = boxes(problem.m, variant.tokens / schedule.cluster_n);
    params.tokens = maps_of(problem.a.matrix, problem, problem.m, params.token_boxes);
  }
  params.channel_boxes =
      Boxes::over(problem.n, min_of(params.width, variant.channels / schedule.cluster_m));
  params.channels[0] = maps_of(problem.b.matrix, problem, problem.n, params.channel_boxes);
  if (problem.gated) {
    params.channels[1] = maps_of(problem.up.matrix, problem, problem.n, params.channel_boxes);
  }
  if (params.stores_panels) {
    params.out_panels =
        map_of(problem.out, problem.batch, problem.m, problem.n, StagedPanel::kRows);
  }
  return params;
}

template <Variant kVariant>
void launch_variant(const Problem& problem, const Schedule& schedule, Stream stream) {
  const Params params = make_params(problem, kVariant, schedule);
  const int tiles = params.order.most_tiles();
  const hw::LaunchOptions options{.cluster_blocks = schedule.cluster_blocks(),
                                  .starts_early = true};
  if constexpr (kVariant.layout == Layout::kWide) {
    using Kernel = WideKernel<kVariant>;
    const int resident = hw::resident_clusters<Kernel>(options.cluster_blocks);
    const int clusters = schedule.splits > 1 ? tiles : min_of(tiles, resident);
    hw::launch<Kernel>(clusters * options.cluster_blocks, params, stream, options);
  } else {
    hw::launch<NarrowKernel<kVariant>>(tiles * options.cluster_blocks, params, stream, options);
  }
}

template <Summation kSummation>
void launch_product(const Problem& problem, int variant, const Schedule& schedule, Stream stream) {
  with_variant<kVariants>(variant, [&]<Variant kVariant>() {
    if constexpr (kVariant.summation == kSummation)
      launch_variant<kVariant>(problem, schedule, stream);
  });
}

}  // namespace tilesieve::gemm::sm90
