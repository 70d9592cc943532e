// The form of a mask that intervals cannot hold: a grid of square cells, each of which names a
// bitmap. Equal cells name the same one, so a regular pattern needs few, and they stay in cache.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hw/host_or_device.hpp"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::mask {

inline constexpr int kCellSide = 64;
inline constexpr int kWordRows = 32;

// Bit r of words[w][k] is set where the cell's row 32w + r cannot see its key k.
struct alignas(16) Bitmap {
  std::uint32_t words[kCellSide / kWordRows][kCellSide];
};

// Every mask's first two bitmaps. Kernels read them like any other, without a branch.
inline constexpr int kAllVisible = 0;
inline constexpr int kAllHidden = 1;
inline constexpr int kUniformBitmaps = 2;

inline constexpr std::int64_t kMaxCells = 1 << 30;

// The indices of a cell along one axis, of `length` in all.
TS_HOST_DEVICE constexpr Range extent_of_cell(int cell, int length) {
  return {cell * kCellSide, min_of((cell + 1) * kCellSide, length)};
}

// The pieces of `size` indices that a range, which is not empty, overlaps.
TS_HOST_DEVICE constexpr Range pieces_of(Range range, int size) {
  return {range.begin / size, (range.end - 1) / size + 1};
}

struct Cells {
  const int* grid = nullptr;  // [slices, across, down]: indices of bitmaps
  const Bitmap* bitmaps = nullptr;
  int across = 0;
  int down = 0;

  // The last cell of either axis also stands for all that lies beyond it.
  [[nodiscard]] TS_HOST_DEVICE int at(int slice, int key_cell, int row_cell) const {
    const int column = slice * across + min_of(key_cell, across - 1);
    return hw::load_constant(grid + (column * down + min_of(row_cell, down - 1)));
  }

  // The word that holds a pair. Those of the cell's later keys follow it.
  [[nodiscard]] TS_HOST_DEVICE const std::uint32_t* word_of(int slice, unsigned key,
                                                            unsigned row) const {
    const int bitmap =
        at(slice, static_cast<int>(key / kCellSide), static_cast<int>(row / kCellSide));
    return &bitmaps[bitmap].words[row % kCellSide / kWordRows][key % kCellSide];
  }
};

}  // namespace tilesieve::mask
