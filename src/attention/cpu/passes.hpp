// The CPU's forward and backward passes. Their plans have the tile shape kTile.
#pragma once

#include "attention/cpu/gradient_tile.hpp"

namespace tilesieve::attn::cpu {

// Only the 8-bit modes use `workspace`.
void run_forward(const ForwardProblem& problem, const Plan& plan, void* workspace);

std::size_t backward_workspace_bytes(const ForwardProblem& problem);
void run_backward(const BackwardProblem& problem, const Plan& plan, void* workspace);

// The last part of run_backward, if the call has a `d_bias`.
void sum_bias_gradient(const BackwardProblem& problem, const Plan& plan, const RowTerms& terms);

}  // namespace tilesieve::attn::cpu
