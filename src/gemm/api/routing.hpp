// The checks that only a grouped product needs.
#pragma once

#include <cstdint>
#include <string_view>

#include "gemm/api/scales.hpp"

namespace tilesieve::gemm {

// `a` is [M, K] and `weights` [E, N, K]. Both are known to be matrices.
void require_experts(Named weights, Named a);

void require_offsets(const TensorView& offsets, Named weights, Named a);

// Scales of [E] or [E, N] as [E, 1, 1] or [E, N, 1]. Their first axis is always the experts'.
fp8::Scale with_axes_of_experts(const fp8::Scale& scale, std::string_view name, Named weights);

// Offsets on the CPU are checked here, and those on a GPU by the kernels.
Routing read_routing(const TensorView& offsets, std::int64_t m);

}  // namespace tilesieve::gemm
