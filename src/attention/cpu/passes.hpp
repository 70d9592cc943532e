// The CPU's forward and backward passes. Their plans have the tile shape kTile.
#pragma once

#include "attention/cpu/tiles.hpp"

namespace tilesieve::attn::cpu {

// Only the 8-bit modes use `workspace`.
void run_forward(const ForwardProblem& problem, const Plan& plan, void* workspace);

// `delta` is scratch memory shaped like lse.
void run_backward(const BackwardProblem& problem, const Plan& plan, float* delta);

}  // namespace tilesieve::attn::cpu
