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

// TMA is slow to fill in rows past the end, so a narrow block clears those once itself.
inline int token_box_of(const Problem& problem, const Variant& variant, const Schedule& schedule) {
  if (variant.layout == Layout::kWide) return variant.tokens / schedule.cluster_n;
  return variant.quantizes ? 0 : min_of(variant.tokens, problem.m);
}

inline Params make_params(const Problem& problem, const Variant& variant,
                          const Schedule& schedule) {
  Params params(problem, variant, schedule);
  plan_prefetch(params, variant);
  params.token_box = token_box_of(problem, variant, schedule);
  params.channel_box = min_of(params.width, variant.channels / schedule.cluster_m);
  params.streams_weights =
      problem.m / (problem.grouped ? problem.batch : 1) <= params.order.tile_tokens;
  params.stores_panels = variant.layout == Layout::kWide && tma_can_store(problem);
  const auto map_weights = [&](const Operand& weights) {
    return map_of(weights.matrix, problem.batch, problem.n, problem.k, params.channel_box);
  };
  if (params.token_box > 0) {
    params.tokens = map_of(problem.a.matrix, problem.batch, problem.m, problem.k, params.token_box);
  }
  params.channels[0] = map_weights(problem.b);
  if (problem.gated) params.channels[1] = map_weights(problem.up);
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
