// The cache as this process knows it, and the choice that it makes for a product.
#pragma once

#include <cstdint>
#include <optional>

#include "gemm/engine.hpp"
#include "tune/cache_file.hpp"

namespace tilesieve::tune {

enum class Source : std::uint8_t {
  kCostModel,
  kNearestEntry,  // tuned for another M
  kEntry,
};

struct Decision {
  gemm::Choice choice;
  Source source = Source::kCostModel;
};

// The entry for the problem's bucket; else that of the nearest tuned M, unless the cost model
// expects it to do badly here; else the cost model's favourite. An entry whose variant is unknown
// counts as absent. The file is looked at only the first time that a shape is met.
Decision decide(const gemm::Engine& engine, const gemm::Problem& problem);

// The usable entry for the problem's bucket, with whatever other processes have saved since.
std::optional<Entry> find_entry(const gemm::Engine& engine, const gemm::Problem& problem);

void record(const Key& key, const Entry& entry);

}  // namespace tilesieve::tune
