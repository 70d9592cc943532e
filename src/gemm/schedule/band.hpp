// A grouped product's schedule, as it lies in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/problem.hpp"

namespace tilesieve::gemm {

// The fewest tokens that any variant's tile has.
inline constexpr int kThinnestTile = 16;

// Consecutive rows of tiles that multiply the same weights.
struct alignas(8) Band {
  int batch = 0;  // or the expert
  int token = 0;
  int token_end = 0;  // of the batch entry or expert, not of the band
  int first_row = 0;
  int height = 1;
  int is_odd = 0;  // then it runs backwards, to start on the weights that are still in L2
};

// The header. Each row of tiles' band follows it; those past `rows` have no tokens.
struct alignas(Band) BandList {
  int rows;

  [[nodiscard]] TS_HOST_DEVICE Band* of_row(unsigned row) {
    return reinterpret_cast<Band*>(this + 1) + row;
  }
};

// Whatever the routing: each expert in use may leave all but one row of its last tile empty.
inline int most_tile_rows(const Problem& problem, int tile_tokens) {
  const std::int64_t in_use = min_of(problem.batch, problem.m);
  return static_cast<int>((problem.m + in_use * (tile_tokens - 1)) / tile_tokens);
}

// Enough for every variant.
inline std::size_t band_list_bytes(const Problem& problem) {
  if (!problem.grouped) return 0;
  return sizeof(BandList) + sizeof(Band) * most_tile_rows(problem, kThinnestTile);
}

}  // namespace tilesieve::gemm
