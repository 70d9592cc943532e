// The kernels that are compiled: these shapes, in bf16 and fp16. Other head dims run on the first
// shape that holds them.
#pragma once

#include <array>

#include "attention/problem.hpp"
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
                 .queries_in_registers = true},
    ForwardShape{.head_dim = 128,
                 .value_dim = 128,
                 .keys = 128,
                 .query_stages = 1,
                 .queries_in_registers = true},
    ForwardShape{.head_dim = 192,
                 .value_dim = 128,
                 .keys = 96,
                 .query_stages = 1,
                 .support_registers = 40,
                 .queries_in_registers = true,
                 .early_keys = 48},
    ForwardShape{.head_dim = 256,
                 .value_dim = 256,
                 .keys = 64,
                 .query_stages = 1,
                 .bit_stages = 2,
                 .sent_panels = 1,
                 .early_keys = 64},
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
                                         .early_keys = 96};

// Calls visit.template operator()<shape>() for the shape that serves a call in its own precision.
template <class Visit>
auto with_forward_shape(const ForwardProblem& problem, Visit visit) {
  if (problem.suits_tall_tiles && problem.size.head_dim <= kTallShape.head_dim &&
      problem.size.value_dim <= kTallShape.value_dim) {
    return visit.template operator()<kTallShape>();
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
                 .queries_in_registers = true},
};

// Rows are as many as the registers hold beside dK and dV; stages, as many as shared memory holds.
inline constexpr std::array kBackwardShapes{
    BackwardShape{
        .head_dim = 64, .value_dim = 64, .rows = 96, .query_stages = 3, .d_out_stages = 3},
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
void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream);
void run_eight_bit(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                   Stream stream);
void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream);

}  // namespace tilesieve::attn::sm90
