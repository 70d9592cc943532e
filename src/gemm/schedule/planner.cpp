#include "gemm/schedule/planner.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace tilesieve::gemm {
namespace {

constexpr std::array kSplits{1, 2, 3, 4, 6, kMostSplits};
constexpr std::array kBandTiles{16, 8, 32};  // along M; the likeliest first

bool can_run(const Variant& variant, const Problem& problem) {
  const bool has_e5m2 =
      problem.a.matrix.dtype == DType::kFloat8E5M2 || problem.b.matrix.dtype == DType::kFloat8E5M2;
  return variant.summation == problem.summation && variant.for_e5m2 == has_e5m2 &&
         (variant.can_gate() || !problem.gated) && !variant.quantizes;
}

std::vector<Schedule> schedules_for(const Variant& variant, const Problem& problem) {
  std::vector<Schedule> schedules;
  // Of all that is chosen, only the split changes the order of a sum.
  const int most = problem.batch_invariant ? 1 : std::max(problem.steps(), 1);
  if (variant.layout == Layout::kNarrow) {
    for (const int splits : kSplits) {
      if (splits > most) break;
      schedules.push_back({.splits = splits, .warms_up = true});
      if (problem.grouped) continue;  // it cannot prefetch
      schedules.push_back({.splits = splits});
    }
    return schedules;
  }
  for (const int band : kBandTiles) {
    if (variant.layout == Layout::kMma) {
      schedules.push_back({.band = band});
      continue;
    }
    for (const auto& [m, n] : {std::pair{2, 1}, {1, 2}, {1, 1}, {2, 2}}) {
      schedules.push_back({.cluster_m = m, .cluster_n = n, .band = band / m});
    }
  }
  if (variant.layout == Layout::kWide && most >= kMostWideSplits && !problem.grouped) {
    schedules.push_back({.band = kBandTiles[0], .splits = kMostWideSplits});
  }
  return schedules;
}

// A band that is taller than the product gives the same order as the first of kBandTiles.
bool repeats_another(const Problem& problem, const Variant& variant, const Schedule& schedule) {
  const double tiles = tokens_per_matrix(problem) / variant.tokens;
  const int band = schedule.band * schedule.cluster_m;
  return variant.layout != Layout::kNarrow && band != kBandTiles[0] &&
         tiles <= std::min(band, kBandTiles[0]);
}

}  // namespace

std::vector<Candidate> rank_candidates(const Family& family, const Problem& problem,
                                       const Card& card) {
  std::vector<Candidate> candidates;
  for (int index = 0; index < std::ssize(family.variants); ++index) {
    const Variant& variant = family.variants[index];
    if (!can_run(variant, problem)) continue;
    for (const Schedule& schedule : schedules_for(variant, problem)) {
      double microseconds = family.predict_microseconds(problem, variant, schedule, card);
      // It stays in the list, since another M's entry may name it, but is not worth timing.
      if (repeats_another(problem, variant, schedule)) microseconds *= 2;
      candidates.push_back({{index, schedule}, microseconds});
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  return candidates;
}

std::string name_of(const Variant& variant, const Schedule& schedule) {
  using std::to_string;
  if (variant.layout == Layout::kMma) return variant.name() + "_band" + to_string(schedule.band);
  if (variant.layout == Layout::kNarrow) {
    return variant.name() + "_split" + to_string(schedule.splits) +
           (schedule.warms_up ? "_prefetch" : "_halfprefetch");
  }
  if (schedule.splits > 1) return variant.name() + "_split" + to_string(schedule.splits);
  return variant.name() + "_cluster" + to_string(schedule.cluster_m) + "x" +
         to_string(schedule.cluster_n) + "_band" + to_string(schedule.band);
}

}  // namespace tilesieve::gemm
