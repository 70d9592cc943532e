// The kernels that are compiled: these shapes, in bf16 and fp16. Other head dims run on the first
// shape that holds them.
#pragma once

#include <array>

#include "attention/problem.hpp"
#include "attention/sm80/backward.cuh"
#include "attention/sm80/forward.cuh"

namespace tilesieve::attn::sm80 {

inline constexpr std::array kForwardShapes{
    ForwardShape{.head_dim = 64, .value_dim = 64, .keys = 128},
    ForwardShape{.head_dim = 128, .value_dim = 128},
    ForwardShape{.head_dim = 192, .value_dim = 128},
    ForwardShape{.head_dim = 256, .value_dim = 256, .slabs = 1},
};

// As many keys as the registers hold dK and dV of; then as many rows as shared memory holds.
inline constexpr std::array kBackwardShapes{
    BackwardShape{.head_dim = 64, .value_dim = 64, .rows_at_once = 64, .piece_rows = 16},
    BackwardShape{.head_dim = 128, .value_dim = 128},
    BackwardShape{.head_dim = 192,
                  .value_dim = 128,
                  .rows = 32,
                  .keys = 64,
                  .piece_columns = 48,
                  .held_values = 0,
                  .query_stages = 1,
                  .warps = 4,
                  .blocks = 2},
    BackwardShape{.head_dim = 256,
                  .value_dim = 256,
                  .rows = 32,
                  .keys = 64,
                  .held_values = 64,
                  .query_stages = 1},
};

// For calls with score modifiers, which need registers of their own.
inline constexpr std::array kModifiedShapes{
    ForwardShape{.head_dim = 128, .value_dim = 128, .slabs = 1, .early_keys = 64, .modifies = true},
    ForwardShape{.head_dim = 256, .value_dim = 256, .keys = 32, .slabs = 1, .modifies = true},
};

inline constexpr std::array kModifiedBackwardShapes{
    BackwardShape{.head_dim = 128,
                  .value_dim = 128,
                  .rows = 32,
                  .keys = 64,
                  .held_values = 0,
                  .query_stages = 1,
                  .warps = 4,
                  .blocks = 2,
                  .modifies = true},
    BackwardShape{.head_dim = 256,
                  .value_dim = 256,
                  .rows = 32,
                  .keys = 64,
                  .held_values = 64,
                  .query_stages = 1,
                  .modifies = true},
};

// These call visit.template operator()<shape>() for the shape that serves a call.
template <class Visit>
auto with_forward_shape(const ForwardProblem& problem, Visit visit) {
  return problem.is_modified() ? with_shape<kModifiedShapes>(problem.size, visit)
                               : with_shape<kForwardShapes>(problem.size, visit);
}

template <class Visit>
auto with_backward_shape(const ForwardProblem& problem, Visit visit) {
  return problem.modifiers.any() ? with_shape<kModifiedBackwardShapes>(problem.size, visit)
                                 : with_shape<kBackwardShapes>(problem.size, visit);
}

// Each has a translation unit of its own, so that they compile in parallel.
void run_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                 Stream stream);
void run_backward(const BackwardProblem& problem, const mask::Plan& plan, void* workspace,
                  Stream stream);

}  // namespace tilesieve::attn::sm80
