// Writes a warp's 16 rows of an accumulator to global memory. They pass through shared memory to
// become whole 128-byte lines. No other warp is involved, and any count of rows or channels will
// do.
#pragma once

#include <cstdint>

#include "attention/sm90/operands.cuh"
#include "attention/sm90/scores.cuh"
#include "attention/sm90/softmax.cuh"
#include "hw/hw.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

inline constexpr int kStagedColumns = 64;

template <class Element>
struct RowsTarget {
  Element* first;
  std::int64_t stride;
  int rows;     // of the warp's 16, those that exist; may be negative
  int columns;  // a multiple of 8
};

// Writes a warp's 16 x 16 fragment at (first_row, first_column) of a tile.
template <class Tile>
TS_DEVICE void store_fragment(Tile& tile, int first_row, int first_column,
                              const hw::Array<std::uint32_t, 4>& words, int lane,
                              hw::Site site = {}) {
  hw::store_matrices(tile.at(first_row + lane % 16, first_column + lane / 16 * 8), words, site);
}

// Uses 16 rows of `staging`, from `staging_row`.
template <class Element, int kColumns, class Staging>
TS_DEVICE void store_rows(const hw::Accumulator<kColumns>& values, const RowPair& factors,
                          Staging& staging, int staging_row, const RowsTarget<Element>& target) {
  static_assert(kColumns % kStagedColumns == 0 && Staging::kColumns >= kStagedColumns);
  const int lane = late_lane();
  const int lane_row = lane / 8;
  const int lane_column = lane % 8 * 8;
  Element* const lane_target = target.first + lane_row * target.stride + lane_column;

  TS_UNROLL
  for (int first = 0; first < kColumns; first += kStagedColumns) {
    TS_UNROLL
    for (int column = 0; column < kStagedColumns; column += 16) {
      hw::Array<std::uint32_t, 4> words;
      TS_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = (first + column) / 2 + 2 * word;
        const float factor = factors[row_of_element(i)];
        words[word] = hw::pack<Element>(values[i] * factor, values[i + 1] * factor);
      }
      store_fragment(staging, staging_row, column, words, lane);
    }
    hw::sync_warp();
    TS_UNROLL
    for (int row = 0; row < kWarpRows; row += 4) {
      const auto chunk =
          hw::load_shared<Chunk>(staging.at(staging_row + row + lane_row, lane_column));
      hw::store_global_if(row + lane_row < target.rows && first + lane_column < target.columns,
                          lane_target + row * target.stride + first, chunk);
    }
    hw::sync_warp();
  }
}

}  // namespace tilesieve::attn::sm90
