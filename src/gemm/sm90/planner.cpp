#include "gemm/sm90/planner.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "gemm/sm90/cost_model.hpp"
#include "gemm/sm90/variants.hpp"

namespace tilesieve::gemm::sm90 {
namespace {

constexpr std::array kSplits{1, 2, 3, 4, 6, 8};
constexpr std::array kBandTiles{16, 8, 32};  // along M; the likeliest first

// What memory delivers in the gap between two kernels.
constexpr double kPrefetchBytes = 8e6;

bool can_run(const Variant& variant, const Problem& problem) {
  const bool has_e5m2 =
      problem.a.matrix.dtype == DType::kFloat8E5M2 || problem.b.matrix.dtype == DType::kFloat8E5M2;
  return variant.summation == problem.summation && variant.any_format == has_e5m2 &&
         (variant.can_gate() || !problem.gated);
}

std::vector<Schedule> schedules_for(const Variant& variant, const Problem& problem) {
  std::vector<Schedule> schedules;
  if (variant.layout == Layout::kNarrow) {
    // Of all that is chosen, only the split changes the order of a sum.
    const int most = problem.batch_invariant ? 1 : std::max(problem.steps(), 1);
    for (const int splits : kSplits) {
      if (splits <= most) schedules.push_back({.splits = splits});
    }
    return schedules;
  }
  for (const int band : kBandTiles) {
    for (const auto& [m, n] : {std::pair{2, 1}, {1, 2}, {1, 1}, {2, 2}}) {
      schedules.push_back({.cluster_m = m, .cluster_n = n, .band = band / m});
    }
  }
  return schedules;
}

int prefetch_steps_for(const Problem& problem, const Schedule& schedule) {
  const double bytes_per_step = static_cast<double>(problem.batch) * problem.n * kStepDepth *
                                (problem.gated ? 2 : 1) * schedule.splits;
  return static_cast<int>(std::min<double>(std::round(kPrefetchBytes / bytes_per_step), 64));
}

}  // namespace

std::vector<Candidate> rank_candidates(const Problem& problem, int multiprocessors) {
  std::vector<Candidate> candidates;
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    const Variant& variant = kVariants[index];
    if (!can_run(variant, problem)) continue;
    for (Schedule schedule : schedules_for(variant, problem)) {
      schedule.prefetch_steps = prefetch_steps_for(problem, schedule);
      candidates.push_back(
          {{index, schedule}, predict_microseconds(problem, variant, schedule, multiprocessors)});
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  return candidates;
}

std::string name_of(const Choice& choice) {
  using std::to_string;
  const Variant& variant = kVariants[choice.variant];
  const Schedule& schedule = choice.schedule;
  if (variant.layout == Layout::kNarrow) {
    return variant.name() + "_split" + to_string(schedule.splits);
  }
  return variant.name() + "_cluster" + to_string(schedule.cluster_m) + "x" +
         to_string(schedule.cluster_n) + "_band" + to_string(schedule.band);
}

}  // namespace tilesieve::gemm::sm90
