// Blocks run in waves, each at the pace of its slowest resource. The constants that are not the
// hardware's own were fitted to timings of all candidates: see docs/internals/fp8-kernels.md.
#include "gemm/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "gemm/sm90/variants.hpp"

namespace tilesieve::gemm::sm90 {
namespace {

constexpr double kCyclesPerMicrosecond = 1680;  // at the power limit
constexpr double kCopyMicroseconds = 0.81;  // from asking for a stage to its release, under load
constexpr double kGapMicroseconds = 1.3;    // between two kernels
constexpr double kHiddenGapMicroseconds = 0.31;  // if the next finds room beside this one

// Of one SM, in a cycle.
constexpr double kMultiplyAdds = 4096;
constexpr double kSharedBytes = 128;
constexpr double kWriteWeight = 0.49;  // of a byte that TMA writes, against one that wgmma reads
constexpr double kFetchedBytes = 65;   // from L2, when all SMs ask
constexpr double kTokenWeight =
    0.45;  // of a byte of tokens, which many ask for, against one of weights

// Cycles on a block's own path through a step.
constexpr double kIssueCycles = 157;        // of one loading thread
constexpr double kMulticastCycles = 51;     // waiting for the other blocks
constexpr double kDrainCycles = 72;         // for each sum that is waited for
constexpr double kPairedCycles = 34;        // in its place, where steps are paired,
constexpr double kPairedShare = 0.71;       // beside this much of the products
constexpr double kAddCycles = 0.56;         // for each column that is added into fp32
constexpr double kScaleCycles = 25;         // for block scales,
constexpr double kFmaCycles = 0.33;         // each column of a wide tile's pass,
constexpr double kStripCycles = 9.8;        // each strip of them in a wide tile,
constexpr double kTokenScaleCycles = 0.37;  // and each token of a narrow one

// Cycles around the main loop.
constexpr double kWideEpilogueCycles = 447;
constexpr double kWideChannelCycles = 19;
constexpr double kMergeChannelCycles = 13;  // where two wide blocks split K
constexpr double kStartCycles = 2090;       // of a block that takes another's place
constexpr double kNarrowEpilogueCycles = 1540;
constexpr double kSplitCycles = 300;
constexpr double kStagedBytes = 22;  // of sums, in a cycle

// SMs come in groups of uneven size, whose odd ones large clusters leave over.
constexpr int kUsualGroup = 16;
constexpr double kReachOfLargeClusters = 120.0 / 132;

struct StepCycles {
  double shared;  // of the SM, which its blocks take in turns
  double own;     // of each block's serial path, which overlaps with the others'
};

StepCycles step_cycles(const Variant& variant, const Schedule& schedule) {
  const bool wide = variant.layout == Layout::kWide;
  const bool adds_in_fp32 = variant.summation != Summation::kFast;
  const double warpgroups = (wide ? variant.tokens : variant.channels) / 64.0;
  const double columns = wide ? variant.channels : variant.tokens;
  const double passes = adds_in_fp32 && columns > kWidestSinglePass ? 2 : 1;
  const double products = 64 * columns * kStepDepth / kMultiplyAdds;  // of one warpgroup
  const double read = warpgroups * (64 * passes + columns) * kStepDepth;
  const double written = (variant.tokens + variant.channels) * kStepDepth;

  // A warpgroup that pairs its steps adds one during the other's products, in part.
  const double serial = pairs_steps(variant) ? kPairedShare * products + kPairedCycles
                                             : products + kDrainCycles * passes;
  double own = adds_in_fp32 ? serial + kAddCycles * columns : 0;
  if (variant.summation == Summation::kScaled) {
    own += kScaleCycles + (wide ? kStripCycles * columns / strip_channels_of(variant) +
                                      kFmaCycles * columns / passes
                                : kTokenScaleCycles * columns);
  }
  own = std::max(own, kIssueCycles / operand_warps_of(variant));
  if (schedule.cluster_m * schedule.cluster_n > 1) own += kMulticastCycles;
  return {std::max(warpgroups * products, (read + kWriteWeight * written) / kSharedBytes), own};
}

double epilogue_cycles(const Problem& problem, const Variant& variant, const Schedule& schedule) {
  if (variant.layout == Layout::kWide) {
    const double merge = schedule.splits > 1 ? kMergeChannelCycles * variant.channels : 0;
    return kWideEpilogueCycles + kWideChannelCycles * variant.channels + merge;
  }
  // More blocks share the work of storing, but no less has to be staged.
  const double sum_bytes =
      4.0 * std::min<double>(tokens_per_matrix(problem), variant.tokens) * variant.channels;
  return kNarrowEpilogueCycles + kSplitCycles * schedule.splits +
         sum_bytes / kStagedBytes / std::sqrt(schedule.splits);
}

double usable_multiprocessors(const Card& card, int cluster_blocks) {
  if (cluster_blocks <= 2) return card.multiprocessors;
  const double in_clusters = kUsualGroup - kUsualGroup % cluster_blocks;
  return std::round(card.multiprocessors * kReachOfLargeClusters * in_clusters / kUsualGroup);
}

}  // namespace

double predict_microseconds(const Problem& problem, const Variant& variant,
                            const Schedule& schedule, const Card& card) {
  const double blocks = block_count(problem, variant, schedule);
  const double usable = usable_multiprocessors(card, schedule.cluster_blocks());
  const double slots = usable * variant.blocks_per_sm;
  const double full_waves = std::ceil(blocks / slots) - 1;
  const double last_wave = blocks - full_waves * slots;

  const int steps = ceil_div(problem.steps(), schedule.splits);
  const StepCycles step = step_cycles(variant, schedule);
  const double fetched = (kTokenWeight * variant.tokens / schedule.cluster_n +
                          static_cast<double>(variant.channels) / schedule.cluster_m) *
                         kStepDepth;
  const double memory = memory_microseconds(problem, variant, schedule, card, blocks / slots);
  const auto main_loops = [&](double wave) {
    const double on_sm = std::max(std::ceil(wave / usable) * step.shared, step.own);
    const double from_l2 = wave / card.multiprocessors * fetched / kFetchedBytes;
    return soft_maximum({steps * on_sm / kCyclesPerMicrosecond,
                         steps * from_l2 / kCyclesPerMicrosecond,
                         steps * kCopyMicroseconds / variant.stages, memory * wave / blocks});
  };

  const double epilogue = epilogue_cycles(problem, variant, schedule);
  const bool persists = variant.layout == Layout::kWide && schedule.splits == 1;
  const double change = (epilogue + (persists ? 0 : kStartCycles)) / variant.blocks_per_sm;
  const bool leaves_room = std::ceil(last_wave / usable) < variant.blocks_per_sm;
  return full_waves * (main_loops(slots) + change / kCyclesPerMicrosecond) + main_loops(last_wave) +
         epilogue / kCyclesPerMicrosecond + kGapMicroseconds -
         (leaves_room ? kHiddenGapMicroseconds : 0);
}

}  // namespace tilesieve::gemm::sm90
