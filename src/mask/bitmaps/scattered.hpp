#pragma once

#include <cstddef>
#include <cstdint>

#include "mask/bitmaps/cells.hpp"

namespace tilesieve::mask {

// Whether a mask consists of whole cells that mostly lack visible neighbours, so that tiles of two
// by two cells would be about half hidden. `cells` lie on the host.
inline bool is_scattered(const Cells& cells, std::int64_t slices, std::size_t bitmap_count) {
  constexpr double kFullEnough = 0.6;
  if (bitmap_count != kUniformBitmaps) return false;
  std::int64_t visible = 0;
  std::int64_t in_live_tiles = 0;
  for (int slice = 0; slice < slices; ++slice) {
    for (int key = 0; key < cells.across; key += 2) {
      for (int row = 0; row < cells.down; row += 2) {
        int count = 0;
        for (int cell = 0; cell < 4; ++cell)
          count += cells.at(slice, key + cell / 2, row + cell % 2) == kAllVisible ? 1 : 0;
        visible += count;
        in_live_tiles += count > 0 ? 4 : 0;
      }
    }
  }
  return static_cast<double>(visible) < kFullEnough * static_cast<double>(in_live_tiles);
}

}  // namespace tilesieve::mask
