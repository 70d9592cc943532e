#include "gemm/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace tilesieve::gemm::sm90 {

double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, int multiprocessors) {
  const int width = variant.channels / (problem.gated ? 2 : 1);
  const int cluster = schedule.cluster_m * schedule.cluster_n * schedule.splits;
  const double blocks = 1.0 * problem.batch *
                        ceil_div(problem.m, variant.tokens * schedule.cluster_m) *
                        ceil_div(problem.n, width * schedule.cluster_n) * cluster;
  const double waves = std::ceil(blocks / (multiprocessors * (cluster > 2 ? 0.91 : 1)));
  const double step = std::max(
      {variant.tokens * variant.channels / 32.0 + 60,
       (1.0 * variant.tokens / schedule.cluster_n + 1.0 * variant.channels / schedule.cluster_m) *
           3.5,
       200.0});
  const double tile =
      step * ceil_div(problem.steps(), schedule.splits) +
      variant.tokens * variant.channels / (variant.layout == Layout::kWide ? 20.0 : 4.0) +
      100 * schedule.splits;
  return 2 + std::hypot(waves * tile / 1700, 1.0 * problem.n * problem.k / 4e6);
}

}  // namespace tilesieve::gemm::sm90
