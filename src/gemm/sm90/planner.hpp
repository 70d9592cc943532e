// The search space of the sm90 products, and the cost model that orders it.
#pragma once

#include <string>
#include <vector>

#include "gemm/engine.hpp"

namespace tilesieve::gemm::sm90 {

// The fastest first, as predicted for a card with this many SMs.
std::vector<Candidate> rank_candidates(const Problem& problem, int multiprocessors);

// Such as "wide128x256_stages4_cluster2x1_band8" or "narrow16x64_stages10_split2_prefetch".
std::string name_of(const Choice& choice);

}  // namespace tilesieve::gemm::sm90
