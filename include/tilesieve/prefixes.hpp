#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tilesieve/mask.hpp"

namespace tilesieve {

/// Token sequences laid out as one row, in which each distinct prefix stands once.
struct PackedPrefixes {
  std::vector<std::int64_t> tokens;
  /// Each token's position in the sequences that hold it.
  std::vector<std::int64_t> position_ids;
  /// On the CPU. A token sees what comes before it in those sequences, and itself.
  Mask mask;
  /// For each sequence, where its tokens lie in the row.
  std::vector<std::vector<std::int64_t>> indices;
};

/// Runs on the host. Sequences may be empty, equal, or prefixes of each other.
TILESIEVE_API PackedPrefixes pack_prefixes(std::span<const std::vector<std::int64_t>> sequences);

}  // namespace tilesieve
