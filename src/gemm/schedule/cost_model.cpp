#include "gemm/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace tilesieve::gemm {
namespace {

// Fitted with the constants of sm90.
constexpr double kMemoryEfficiency = 0.9;  // of the published rate
constexpr double kMissedRereads = 0.55;    // of what is read again and outgrows half of L2
constexpr double kSoftness = 2.6;          // the order of the norm that stands in for a maximum

constexpr double kUsualBytesPerMicrosecond = 1e6;

}  // namespace

double matrices_in_use(const Problem& problem) {
  if (!problem.grouped) return problem.batch;
  return std::max(-problem.batch * std::expm1(-1.0 * problem.m / problem.batch), 1.0);
}

double tokens_per_matrix(const Problem& problem) {
  return problem.grouped ? problem.m / matrices_in_use(problem) : problem.m;
}

double block_count(const Problem& problem, const Variant& variant, const Schedule& schedule) {
  const double filled = tokens_per_matrix(problem) / (variant.tokens * schedule.cluster_m);
  // An expert's last tile is half empty on average.
  const double rows = problem.grouped ? std::max(filled + 0.5, 1.0) : std::ceil(filled);
  return std::ceil(matrices_in_use(problem) * rows) * schedule.cluster_blocks() *
         ceil_div(problem.n, variant.width(problem.gated) * schedule.cluster_n);
}

double memory_microseconds(const Problem& problem, const Variant& variant, const Schedule& schedule,
                           const Card& card, double waves) {
  const double k = std::max(problem.k, 1);
  const double weights = k * problem.n * (problem.gated ? 2 : 1);
  const double outputs = static_cast<double>(problem.n) * size_of(problem.out.dtype);
  // Each band reads the weights again, and each wave the band's tokens, unless L2 has kept them.
  const double m = tokens_per_matrix(problem);
  const double band_rows =
      variant.layout == Layout::kNarrow
          ? m
          : std::min<double>(m, schedule.band * schedule.cluster_m * variant.tokens);
  const auto missed = [&](double bytes) {
    return bytes > card.l2_bytes / 2 ? kMissedRereads * bytes : 0;
  };
  const double each =
      weights + (k + outputs) * m + missed(weights) * (std::ceil(m / band_rows) - 1);
  const double bytes =
      matrices_in_use(problem) * each + missed(k * band_rows) * std::max(waves - 1, 0.0);
  const double rate = card.memory_bytes_per_microsecond;
  return bytes / (kMemoryEfficiency * (rate > 0 ? rate : kUsualBytesPerMicrosecond));
}

double soft_maximum(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, kSoftness);
  return std::pow(sum, 1 / kSoftness);
}

}  // namespace tilesieve::gemm
