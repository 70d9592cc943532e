// The search space of a GPU back end's products, in the order of its cost model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "gemm/engine.hpp"
#include "gemm/schedule/cost_model.hpp"

namespace tilesieve::gemm {

// What the planner knows of a back end.
struct Family {
  std::span<const Variant> variants;
  double (*predict_microseconds)(const Problem&, const Variant&, const Schedule&, const Card&);
};

// The fastest first.
std::vector<Candidate> rank_candidates(const Family& family, const Problem& problem,
                                       const Card& card);

// Such as "wide128x256_stages4_cluster2x1_band8" or "narrow16x64_stages10_split2_prefetch".
std::string name_of(const Variant& variant, const Schedule& schedule);

}  // namespace tilesieve::gemm
