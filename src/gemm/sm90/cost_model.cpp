// Two times compete: that of the busiest SM, and that of memory. The constants come from the
// hardware's published rates, not from a fit to these kernels.
#include "gemm/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace tilesieve::gemm::sm90 {
namespace {

constexpr double kCyclesPerMicrosecond = 1600;        // at the power limit
constexpr double kMemoryBytesPerMicrosecond = 3.6e6;  // between an H100's and an H200's
constexpr double kMemoryLatencyMicroseconds = 1.2;    // under load
constexpr double kL2Bytes = 24e6;                     // that a product can count on

// Of one SM, in a cycle.
constexpr double kMultiplyAdds = 4096;
constexpr double kSharedBytes = 128;
constexpr double kFetchedBytes = 44;   // from L2, when all SMs ask
constexpr double kReceivedBytes = 64;  // with what other blocks multicast
constexpr double kRemoteBytes = 24;    // from another block's shared memory

// A warpgroup's own path through a step, if it must wait for each step's sum.
constexpr double kStepLatencyCycles = 140;

struct Grid {
  double blocks;
  double multiprocessors;  // that can take part
  double turns;            // blocks or tiles on the busiest of those
};

Grid grid_of(const Problem& problem, const Variant& variant, const Schedule& schedule,
             int multiprocessors) {
  const double blocks = static_cast<double>(problem.batch) * schedule.cluster_blocks() *
                        ceil_div(problem.m, variant.tokens * schedule.cluster_m) *
                        ceil_div(problem.n, variant.width(problem.gated) * schedule.cluster_n);
  // Large clusters leave over the odd SMs of each group, unless they can double up.
  const bool strands_some = schedule.cluster_blocks() > 2 * variant.blocks_per_sm;
  const double usable = strands_some ? 0.91 * multiprocessors : multiprocessors;
  return {blocks, usable, std::ceil(blocks / usable)};
}

// What one step of one block costs its SM, which `resident` blocks share.
double step_cycles(const Variant& variant, const Schedule& schedule, double resident) {
  const bool wide = variant.layout == Layout::kWide;
  const bool adds_in_fp32 = variant.summation != Summation::kFast;
  const double warpgroups = (wide ? variant.tokens : variant.channels) / 64.0;
  const double columns = wide ? variant.channels : variant.tokens;
  const double passes = adds_in_fp32 && columns > kWidestSinglePass ? 2 : 1;
  const double received = (variant.tokens + variant.channels) * kStepDepth;
  const double fetched = (static_cast<double>(variant.tokens) / schedule.cluster_n +
                          static_cast<double>(variant.channels) / schedule.cluster_m) *
                         kStepDepth;
  const double products = 64 * columns * kStepDepth / kMultiplyAdds;  // of one warpgroup
  const double operand_reads = warpgroups * (64 * passes + columns) * kStepDepth;
  const double own_path = adds_in_fp32 ? products + columns / 2 + kStepLatencyCycles * passes : 0;
  const double slowest =
      std::max({warpgroups * products, (operand_reads + received / 2) / kSharedBytes,
                own_path / resident, received / kReceivedBytes, fetched / kFetchedBytes});
  // Traffic costs power, and so clock speed, even where it is not the limit.
  return slowest + (operand_reads / kSharedBytes + fetched / kFetchedBytes) / 25;
}

double epilogue_cycles(const Problem& problem, const Variant& variant, const Schedule& schedule) {
  if (variant.layout == Layout::kWide) return 400 + 5 * variant.channels;
  const double sum_bytes = 4.0 * std::min(problem.m, variant.tokens) * variant.channels;
  return 200 + 60 * schedule.splits +
         sum_bytes / (schedule.splits > 1 ? kRemoteBytes : 1.5 * kRemoteBytes);
}

double memory_microseconds(const Problem& problem, const Variant& variant, const Schedule& schedule,
                           const Grid& grid) {
  const double k = std::max(problem.k, 1);
  const double weights = k * problem.n * (problem.gated ? 2 : 1);
  double bytes = weights + (k + 2.0 * problem.n) * problem.m;
  if (variant.layout == Layout::kWide) {
    // Each band reads the weights again, and its tokens too if L2 cannot keep them.
    const int band_rows = std::min(problem.m, schedule.band * schedule.cluster_m * variant.tokens);
    if (weights > kL2Bytes) bytes += weights * (ceil_div(problem.m, band_rows) - 1);
    if (k * band_rows > kL2Bytes) bytes += k * band_rows * (grid.turns - 1);
  }
  const double in_flight = std::min(grid.blocks, grid.multiprocessors * variant.blocks_per_sm) *
                           variant.stages * variant.channels * kStepDepth;
  return problem.batch * bytes /
         std::min(kMemoryBytesPerMicrosecond, in_flight / kMemoryLatencyMicroseconds);
}

// What the next kernel can overlap: all of its start if it finds room beside this one.
double gap_microseconds(const Variant& variant, const Schedule& schedule, const Grid& grid) {
  const bool leaves_room = variant.blocks_per_sm > 1 && grid.turns != variant.blocks_per_sm;
  return (leaves_room ? 1.5 : 2.5) + (schedule.prefetches ? 0 : 0.5);
}

}  // namespace

double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, int multiprocessors) {
  const Grid grid = grid_of(problem, variant, schedule, multiprocessors);
  const double resident = std::min<double>(grid.turns, variant.blocks_per_sm);
  const double block_cycles =
      ceil_div(problem.steps(), schedule.splits) * step_cycles(variant, schedule, resident) +
      epilogue_cycles(problem, variant, schedule) / resident;
  const double busiest = grid.turns * block_cycles / kCyclesPerMicrosecond;
  const double memory = memory_microseconds(problem, variant, schedule, grid);
  // A soft maximum: two times that are alike do not overlap perfectly.
  return gap_microseconds(variant, schedule, grid) +
         std::pow(std::pow(busiest, 4) + std::pow(memory, 4), 0.25);
}

}  // namespace tilesieve::gemm::sm90
