// Where the reference need not look, so that its cost follows the visible pairs and not the square
// of the length. It asks is_visible alone, and shares nothing with the kernels' schedules.
#pragma once

#include <cstdint>
#include <vector>

#include "lab/reference.hpp"

namespace tilesieve::lab {

// The square tiles of one batch entry and head that hold a visible pair, in rising order.
struct VisibleTiles {
  static constexpr std::int64_t kSide = 64;

  static VisibleTiles of(const AttentionCase& attention, std::int64_t batch, std::int64_t head);

  std::vector<std::vector<int>> key_tiles;  // for each tile of rows
  std::vector<std::vector<int>> row_tiles;  // for each tile of keys
};

}  // namespace tilesieve::lab
