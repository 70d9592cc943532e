// Predicts how long a product takes, well enough to put its candidates in order.
#pragma once

#include "gemm/problem.hpp"
#include "gemm/sm90/variant.hpp"

namespace tilesieve::gemm::sm90 {

double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, int multiprocessors);

}  // namespace tilesieve::gemm::sm90
