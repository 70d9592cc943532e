// A varlen call with few queries for its keys is a step of serving. The paged kernels read its
// offsets themselves, which spares it a mask and a plan, and cut its keys into splits of like
// length.
#pragma once

#include <optional>

#include "attention/api/call.hpp"
#include "attention/serving/problem.hpp"

namespace tilesieve::attn {

// `problem` is the call's forward pass, as laid out for `engine`.
std::optional<PagedProblem> as_decoding_step(const Call& call, const ForwardProblem& problem,
                                             const Engine& engine);

}  // namespace tilesieve::attn
