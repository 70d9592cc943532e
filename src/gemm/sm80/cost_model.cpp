// The constants are the published rates of Ada cards, not a fit to these kernels.
#include "gemm/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "gemm/sm80/variants.hpp"

namespace tilesieve::gemm::sm80 {
namespace {

constexpr double kCyclesPerMicrosecond = 2400;
constexpr double kGapMicroseconds = 3;  // between kernels, and to fill the pipeline

// Of one SM, in a cycle.
constexpr double kMultiplyAdds = 1024;
constexpr double kTensorCores = 4;  // a warp has the use of one
constexpr double kSharedBytes = 128;
constexpr double kFetchedBytes = 24;  // from L2, when all SMs ask

// While a block meets at its barrier, only another block can keep the SM busy.
constexpr double kBarrierCycles = 150;
constexpr double kCyclesPerOutput = 0.2;

// What one step of one block costs its SM, which `resident` blocks share.
double step_cycles(const Variant& variant, double resident) {
  const double warps = warps_of(variant);
  const double products = static_cast<double>(variant.tokens) * variant.channels * kStepDepth /
                          kMultiplyAdds / std::min(warps * resident / kTensorCores, 1.0);
  const double fetched = (variant.tokens + variant.channels) * kStepDepth;
  const double read = (2.0 * variant.tokens + warps / 2 * variant.channels) * kStepDepth;
  return soft_maximum({products, (fetched + read) / kSharedBytes, fetched / kFetchedBytes}) +
         kBarrierCycles / resident;
}

}  // namespace

double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, const Card& card) {
  const double blocks = block_count(problem, variant, schedule);
  const double turns = std::ceil(blocks / card.multiprocessors);
  const double resident = std::min<double>(turns, variant.blocks_per_sm);
  const double block_cycles = problem.steps() * step_cycles(variant, resident) +
                              kCyclesPerOutput *
                                  std::min<double>(tokens_per_matrix(problem), variant.tokens) *
                                  variant.channels;
  return kGapMicroseconds +
         soft_maximum({turns * block_cycles / kCyclesPerMicrosecond,
                       memory_microseconds(problem, variant, schedule, card, turns / resident)});
}

}  // namespace tilesieve::gemm::sm80
