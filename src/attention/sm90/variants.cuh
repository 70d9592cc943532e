// The kernels that are compiled: these shapes, in bf16 and fp16. Other head dims run on the first
// shape that holds them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/problem.hpp"
#include "attention/sm80/backward.cuh"
#include "attention/sm90/backward/layout.cuh"
#include "attention/sm90/forward/layout.cuh"
#include "core/errors.hpp"
#include "hw/stages.hpp"

namespace tilesieve::attn::sm90 {

inline constexpr std::array kForwardShapes{
    ForwardShape{.head_dim = 64,
                 .value_dim = 64,
                 .keys = 128,
                 .query_stages = 1,
                 .key_stages = 3,
                 .queries_in_registers = true,
                 .speculates = true,
                 .speculated_early = 24},
    ForwardShape{.head_dim = 80,
                 .value_dim = 80,
                 .keys = 128,
                 .query_stages = 1,
                 .queries_in_registers = true,
                 .speculates = true,
                 .speculated_early = 24},
    ForwardShape{.head_dim = 96,
                 .value_dim = 96,
                 .keys = 128,
                 .query_stages = 1,
                 .queries_in_registers = true,
                 .speculates = true,
                 .speculated_early = 24},
    ForwardShape{.head_dim = 128,
                 .value_dim = 128,
                 .keys = 128,
                 .query_stages = 1,
                 .support_registers = 40,
                 .queries_in_registers = true,
                 .speculates = true,
                 .speculated_early = 24},
    ForwardShape{.head_dim = 192,
                 .value_dim = 128,
                 .keys = 96,
                 .query_stages = 1,
                 .support_registers = 40,
                 .queries_in_registers = true,
                 .early_keys = 48,
                 .speculates = true,
                 .speculated_early = 24},
    ForwardShape{.head_dim = 256,
                 .value_dim = 256,
                 .keys = 64,
                 .query_stages = 1,
                 .bit_stages = 2,
                 .sent_panels = 1,
                 .speculates = true,
                 .speculated_early = 40},
};

// At this head dim the softmax outlasts the products, so a third warpgroup pays.
inline constexpr ForwardShape kTallShape{.head_dim = 64,
                                         .value_dim = 64,
                                         .keys = 96,
                                         .math_groups = 3,
                                         .query_stages = 1,
                                         .key_stages = 3,
                                         .support_registers = 32,
                                         .queries_in_registers = true,
                                         .speculates = true};

// It also pays for the images that vision towers pack, although Q then has no room in the
// registers.
inline constexpr ForwardShape kTallVisionShape{.head_dim = 80,
                                               .value_dim = 80,
                                               .keys = 96,
                                               .math_groups = 3,
                                               .query_stages = 1,
                                               .support_registers = 32,
                                               .speculates = true};

// For very short sequences, which would leave a second warpgroup without rows. The two blocks of an
// SM work on two of them. The key tile stays, and with it the bits.
inline constexpr ForwardShape kLowShape{.head_dim = 64,
                                        .value_dim = 64,
                                        .keys = kForwardShapes[0].keys,
                                        .math_groups = 1,
                                        .query_stages = 1,
                                        .support_registers = 56,
                                        .queries_in_registers = true,
                                        .blocks = 2};

constexpr ForwardShape with_residual(ForwardShape shape, bool keeps) {
  shape.keeps_residual = keeps;
  return shape;
}

constexpr ForwardShape modifying(ForwardShape shape, std::uint8_t options = kAllOptions) {
  shape = with_residual(shape, shape.head_dim <= kMostWideChannels);
  shape.options = options;
  shape.speculates &= options == kMaxLogit || options == kSegments;
  if (options == kMaxLogit) shape.speculated_early = 32;
  if (shape.head_dim >= 256) shape.support_registers = 40;
  return shape;
}

constexpr ForwardShape wide_shape(int head_dim) {
  return modifying({.head_dim = head_dim,
                    .value_dim = kMostWideChannels,
                    .keys = 32,
                    .query_stages = 1,
                    .bit_stages = 2,
                    .sent_panels = 1,
                    .value_parts = 2,
                    .held_slices = 10});
}

// For calls with score modifiers or segments, and for all with wide heads.
inline constexpr std::array kModifiedShapes{
    modifying(kForwardShapes[0]), modifying(kForwardShapes[3]),  modifying(kForwardShapes[4]),
    modifying(kForwardShapes[5]), wide_shape(kMostWideChannels), wide_shape(kMostLatentChannels)};

// Options that models use alone at these head dims have faster kernels of their own: dropout as in
// BERT and GPT-2, a bias as in T5, ALiBi as in BLOOM and MPT, the largest logit, and
// `batch_invariant`.
inline constexpr std::array kSingleOptionShapes{
    modifying(kForwardShapes[0], kDropout), modifying(kForwardShapes[0], kBias),
    modifying(kForwardShapes[3], kAlibi), modifying(kForwardShapes[3], kMaxLogit),
    modifying(kForwardShapes[3], kSegments)};

// A tile is one cell, so no step multiplies a hidden one. The two blocks of an SM fill each other's
// gaps, as two warpgroups would.
constexpr ForwardShape one_cell_shape(int channels) {
  return modifying({.head_dim = channels,
                    .value_dim = channels,
                    .keys = mask::kCellSide,
                    .math_groups = 1,
                    .query_stages = 1,
                    .key_stages = 256 / channels,
                    .support_registers = 40,
                    .queries_in_registers = true,
                    .early_keys = mask::kCellSide,
                    .blocks = 2},
                   kAllOptions & ~kSegments);
}

inline constexpr std::array kOneCellShapes{one_cell_shape(64), one_cell_shape(128)};

inline bool suits_one_cell_tiles(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  return problem.masking.scattered && problem.precision == Precision::kNative &&
         size.q_len > kFewQueries && !problem.batch_invariant &&
         max_of(size.head_dim, size.value_dim) <= kOneCellShapes.back().head_dim;
}

// Whether a call may have several segments: see schedule/splits.cuh.
inline bool sums_by_segment(const ForwardProblem& problem) {
  constexpr int kOddestTile = kForwardShapes[4].keys;
  return problem.batch_invariant &&
         problem.size.kv_len > segment_tiles_for(kOddestTile) * kOddestTile;
}

inline bool needs_modified_shape(const ForwardProblem& problem) {
  return problem.is_modified() || sums_by_segment(problem) || problem.size.is_wide() ||
         suits_one_cell_tiles(problem);
}

inline int options_of(const ForwardProblem& problem) {
  const ScoreModifiers& modifiers = problem.modifiers;
  return (modifiers.has_bias() ? kBias : 0) | (modifiers.has_alibi() ? kAlibi : 0) |
         (modifiers.dropout.drops() ? kDropout : 0) |
         (problem.max_logit != nullptr ? kMaxLogit : 0) |
         (sums_by_segment(problem) ? kSegments : 0);
}

// Visits kGeneral, unless it has a twin for just these options.
template <ForwardShape kGeneral, std::size_t kIndex = 0, class Visit>
auto with_single_option(int options, Visit visit) {
  if constexpr (kIndex == kSingleOptionShapes.size()) {
    return visit.template operator()<kGeneral>();
  } else {
    if constexpr (constexpr ForwardShape kTwin = kSingleOptionShapes[kIndex];
                  kTwin.head_dim == kGeneral.head_dim) {
      if (options == kTwin.options) return visit.template operator()<kTwin>();
    }
    return with_single_option<kGeneral, kIndex + 1>(options, visit);
  }
}

// Calls visit.template operator()<shape>() for the shape that serves such a call.
template <class Visit>
auto with_modified_shape(const ForwardProblem& problem, Visit visit) {
  if (suits_one_cell_tiles(problem)) return with_shape<kOneCellShapes>(problem.size, visit);
  return with_shape<kModifiedShapes>(problem.size, [&]<ForwardShape kShape> {
    return with_single_option<kShape>(options_of(problem), visit);
  });
}

// Tall tiles must not span many queries that see other keys. A masked call's choice does not follow
// its length, which would tie a document's bits to its neighbours.
inline bool suits_tall_tiles(const ForwardProblem& problem) {
  constexpr int kManyHeads = 4;
  constexpr double kGain = 1.12;
  const Extents& size = problem.size;
  const Masking& masking = problem.masking;
  if (size.q_len <= kFewQueries || masking.form == Masking::kCells || problem.batch_invariant)
    return false;
  if (masking.form == Masking::kIntervals)
    return size.group_size() >= kManyHeads && !masking.per_query_head;

  // A few blocks stand for all.
  const auto cost = [&](const ForwardShape& shape) {
    const mask::Plan plan{size.q_len, size.kv_len,
                          forward_tiling_of(problem, {shape.rows(), shape.keys}), masking.band};
    const int blocks = plan.counts(0).row_blocks;
    const int samples = std::min(blocks, 8);
    double keys = 0;
    for (int sample = 0; sample < samples; ++sample) {
      const int block = static_cast<int>(std::int64_t{blocks} * (2 * sample + 1) / (2 * samples));
      keys += (plan.row_block(0, block).key_tiles.size() + 1) * shape.keys;
    }
    return keys / samples * blocks * shape.rows();
  };
  return cost(kTallShape) < kGain * cost(kForwardShapes[0]);
}

inline bool suits_tall_vision_tiles(const ForwardProblem& problem) {
  const Masking& masking = problem.masking;
  return problem.size.q_len > kFewQueries && masking.form == Masking::kIntervals &&
         !masking.is_causal && !masking.has_window && !problem.batch_invariant;
}

// Whether its sequences have at most so many packed rows, on average.
inline bool has_few_rows(const Extents& size, std::int64_t sequences, int most_rows) {
  return std::int64_t{size.q_len} * size.group_size() <= sequences * most_rows;
}

// Under a window, the order of a row's tiles follows its block.
inline bool suits_low_tiles(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  const Masking& masking = problem.masking;
  return size.q_len > kFewQueries && masking.sequences && !masking.has_window &&
         has_few_rows(size, *masking.sequences, kLowShape.rows());
}

// Calls visit.template operator()<shape>() for the shape that serves any other call in its own
// precision.
template <class Visit>
auto with_forward_shape(const ForwardProblem& problem, Visit visit) {
  const int channels = max_of(problem.size.head_dim, problem.size.value_dim);
  if (channels <= kTallShape.head_dim) {
    if (suits_tall_tiles(problem)) return visit.template operator()<kTallShape>();
    if (suits_low_tiles(problem)) return visit.template operator()<kLowShape>();
  } else if (channels <= kTallVisionShape.head_dim && suits_tall_vision_tiles(problem)) {
    return visit.template operator()<kTallVisionShape>();
  }
  return with_shape<kForwardShapes>(problem.size, visit);
}

inline constexpr std::array kEightBitShapes{
    ForwardShape{.head_dim = 64,
                 .value_dim = 64,
                 .keys = 128,
                 .query_stages = 1,
                 .key_stages = 3,
                 .queries_in_registers = true},
    ForwardShape{.head_dim = 128,
                 .value_dim = 128,
                 .keys = 128,
                 .query_stages = 1,
                 .key_stages = 3,
                 .sent_panels = 1,
                 .support_registers = 40,
                 .queries_in_registers = true},
    ForwardShape{.head_dim = 256,
                 .value_dim = 256,
                 .keys = 64,
                 .query_stages = 1,
                 .bit_stages = 2,
                 .sent_panels = 1,
                 .support_registers = 40},
};

// Rows are as many as the registers hold beside dK and dV; stages, as many as shared memory holds.
inline constexpr std::array kBackwardShapes{
    BackwardShape{.head_dim = 64, .value_dim = 64, .rows = 128, .support_registers = 24},
    BackwardShape{.head_dim = 80, .value_dim = 80, .rows = 64},
    BackwardShape{.head_dim = 96, .value_dim = 96, .rows = 64},
    BackwardShape{.head_dim = 128, .value_dim = 128, .rows = 64, .support_registers = 24},
    BackwardShape{
        .head_dim = 192, .value_dim = 128, .rows = 48, .key_stages = 1, .support_registers = 24},
    BackwardShape{.head_dim = 256,
                  .value_dim = 256,
                  .rows = 64,
                  .keys = 64,
                  .key_stages = 1,
                  .d_out_stages = 1,
                  .support_registers = 24},
};

// For lengths that would leave much of a taller tile empty, and to make room for score modifiers.
inline constexpr BackwardShape kShortBackwardShape{
    .head_dim = 64, .value_dim = 64, .rows = 96, .query_stages = 3, .d_out_stages = 3};

// Calls visit.template operator()<shape>() for the shape that serves a call without modifiers.
template <class Visit>
auto with_plain_backward_shape(const Extents& size, Visit visit) {
  constexpr double kTallStep = 1.2;  // its time, over that of a short one
  if (max_of(size.head_dim, size.value_dim) <= kShortBackwardShape.head_dim &&
      ceil_div(size.q_len, kShortBackwardShape.rows) <
          kTallStep * ceil_div(size.q_len, kBackwardShapes[0].rows)) {
    return visit.template operator()<kShortBackwardShape>();
  }
  return with_shape<kBackwardShapes>(size, visit);
}

constexpr BackwardShape modifying(BackwardShape shape) {
  shape.modifies = true;
  return shape;
}

inline constexpr std::array kModifiedBackwardShapes{
    modifying(kShortBackwardShape), modifying(kBackwardShapes[3]), modifying(kBackwardShapes[5])};

// dK and dV of a wgmma's 64 keys would fill all of an SM's registers. The kernel of the older cards
// can take 32.
inline constexpr sm80::BackwardShape kWideBackwardShape{.head_dim = kMostWideChannels,
                                                        .value_dim = kMostWideChannels,
                                                        .rows = 32,
                                                        .keys = 32,
                                                        .piece_columns = 64,
                                                        .held_values = 0,
                                                        .modifies = true,
                                                        .splits_depth = true};

template <class Visit>
auto with_backward_shape(const ForwardProblem& problem, Visit visit) {
  if (problem.size.is_wide()) return visit.template operator()<kWideBackwardShape>();
  return problem.modifiers.any() ? with_shape<kModifiedBackwardShapes>(problem.size, visit)
                                 : with_plain_backward_shape(problem.size, visit);
}

// Calls visit(Element{}) for the element type of `dtype`.
template <class Visit>
void with_element(DType dtype, Visit visit) {
  if (dtype != DType::kFloat16) {
    visit(BFloat16{});
  } else if constexpr (hw::kTraced) {
    fail_value("the kernels with stamps take bf16 only");
  } else {
    visit(Float16{});
  }
}

// Each has a translation unit of its own, so that they compile in parallel.
template <bool kKeepsResidual>
void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream);
void run_modified_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                          Stream stream);
void run_eight_bit(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                   Stream stream);
void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream);
void run_modified_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                           Stream stream);
void run_wide_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                       Stream stream);

}  // namespace tilesieve::attn::sm90
