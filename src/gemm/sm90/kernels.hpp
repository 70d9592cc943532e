#pragma once

#include "gemm/common/kernels.hpp"

namespace tilesieve::gemm::sm90 {

// Each summation's variants are a translation unit, so that they compile side by side.
template <Summation kSummation>
void launch_product(const Problem& problem, int variant, const Schedule& schedule, Stream stream);

}  // namespace tilesieve::gemm::sm90
