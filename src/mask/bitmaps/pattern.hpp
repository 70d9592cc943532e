// A caller's tensor of pairs or of blocks, read cell by cell on the device where it lies. Only the
// cells that turn out to be mixed are packed into bitmaps.
#pragma once

#include <cstdint>

#include "mask/bitmaps/cells.hpp"
#include "mask/integers.hpp"
#include "tilesieve/tensor.hpp"

namespace tilesieve::mask {

// What a cell holds: either of these, or both.
inline constexpr std::uint8_t kSomeVisible = 1;
inline constexpr std::uint8_t kSomeHidden = 2;

struct CellPlace {
  int batch;
  int head;
  int key_cell;
  int row_cell;
};

// No extent is 0. Cells are numbered in the order of Cells::grid.
struct Pattern {
  Integers keep;  // [batch, head, block of keys, block of rows]; nonzero for visible
  int batch;
  int heads;
  int q_len;
  int kv_len;
  int block_rows = 1;
  int block_keys = 1;

  [[nodiscard]] TS_HOST_DEVICE int across() const { return ceil_div(kv_len, kCellSide); }
  [[nodiscard]] TS_HOST_DEVICE int down() const { return ceil_div(q_len, kCellSide); }
  [[nodiscard]] TS_HOST_DEVICE int cell_count() const { return batch * heads * across() * down(); }

  // Then no cell is mixed, whatever the values.
  [[nodiscard]] bool has_whole_cells() const {
    return block_rows % kCellSide == 0 && block_keys % kCellSide == 0;
  }

  [[nodiscard]] TS_HOST_DEVICE CellPlace place_of(int cell) const {
    const int slice = cell / down() / across();
    return {slice / heads, slice % heads, cell / down() % across(), cell % down()};
  }

  // What member `rank` of a team of `size` finds in its share of a cell.
  [[nodiscard]] TS_HOST_DEVICE int survey(int cell, int rank, int size) const {
    const CellPlace place = place_of(cell);
    const Range rows = pieces_of(extent_of_cell(place.row_cell, q_len), block_rows);
    const Range keys = pieces_of(extent_of_cell(place.key_cell, kv_len), block_keys);
    int found = 0;
    for (int row = rows.begin; row < rows.end && found != (kSomeVisible | kSomeHidden); ++row) {
      for (int key = keys.begin + rank; key < keys.end; key += size) {
        found |= keep.at(place.batch, place.head, key, row) != 0 ? kSomeVisible : kSomeHidden;
      }
    }
    return found;
  }

  // words[word][key_in_cell] of a cell's bitmap. Pairs outside the pattern are unspecified.
  [[nodiscard]] TS_HOST_DEVICE std::uint32_t pack(int cell, int word, int key_in_cell) const {
    const CellPlace place = place_of(cell);
    const int key = min_of(place.key_cell * kCellSide + key_in_cell, kv_len - 1) / block_keys;
    const int first_row = place.row_cell * kCellSide + word * kWordRows;
    const int end = min_of(kWordRows, q_len - first_row);
    std::uint32_t hidden = 0;
    for (int bit = 0, block = first_row / block_rows; bit < end; ++block) {
      const int next = (block + 1) * block_rows - first_row;
      const std::uint32_t rows = hw::ones_from(bit) & ~hw::ones_from(next);
      hidden |= keep.at(place.batch, place.head, key, block) == 0 ? rows : 0;
      bit = next;
    }
    return hidden;
  }
};

// `found` has a byte for each cell. Bitmap i is that of cells[i].
void survey_on_cpu(const Pattern& pattern, std::uint8_t* found, Stream);
void pack_on_cpu(const Pattern& pattern, const int* cells, int count, Bitmap* bitmaps, Stream);

// These only enqueue work. The simulator's library defines them too.
void survey_on_gpu(const Pattern& pattern, std::uint8_t* found, Stream stream);
void pack_on_gpu(const Pattern& pattern, const int* cells, int count, Bitmap* bitmaps,
                 Stream stream);

// For a pattern of whole cells: writes all of Cells::grid, and the uniform bitmaps.
void fill_cells_on_gpu(const Pattern& pattern, int* grid, Bitmap* bitmaps, Stream stream);

}  // namespace tilesieve::mask
