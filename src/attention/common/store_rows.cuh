// Writes a warp's 16 rows of an accumulator to global memory. They pass through shared memory to
// become whole 128-byte lines. No other warp is involved, and any count of rows or channels will
// do.
#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/fragments.cuh"
#include "attention/work.cuh"
#include "hw/hw.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn {

inline constexpr int kStagedColumns = 64;

template <class Element>
struct RowsTarget {
  Element* first;
  std::int64_t stride;
  int rows;     // that exist, or queries if heads are packed; may be negative
  int columns;  // a multiple of 8
  mask::HeadPacking packing{};
  std::int64_t head_stride = 0;
};

// How fragments reach shared memory. Cards before Hopper have no stmatrix.
enum class Staged : std::uint8_t { kByMatrices, kByWords };

// Writes a warp's 16 x 16 fragment at (first_row, first_column) of a tile.
template <Staged kHow = Staged::kByMatrices, class Tile>
TS_DEVICE void store_fragment(Tile& tile, int first_row, int first_column,
                              const hw::Array<std::uint32_t, 4>& words, int lane,
                              hw::Site site = {}) {
  if constexpr (kHow == Staged::kByMatrices) {
    hw::store_matrices(tile.at(first_row + lane % 16, first_column + lane / 16 * 8), words, site);
  } else {
    TS_UNROLL
    for (int word = 0; word < 4; ++word) {
      const hw::SharedAddress chunk = tile.at(lane / 4, first_column + word / 2 * 8);
      hw::store_shared(chunk + (first_row + word % 2 * 8) * Tile::kRowBytes + lane % 4 * 4,
                       words[word], site);
    }
  }
}

// Scales and rounds the 64 columns from `first`, into the 16 rows of `staging` from `row`.
template <class Element, Staged kHow = Staged::kByMatrices, int kColumns, class Staging>
TS_DEVICE void stage_panel(const hw::Accumulator<kColumns>& values, const RowPair& factors,
                           int first, Staging& staging, int lane, int row = 0) {
  TS_UNROLL
  for (int column = 0; column < kStagedColumns; column += 16) {
    if (first + column + 16 > kColumns) break;
    hw::Array<std::uint32_t, 4> words;
    TS_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int i = (first + column) / 2 + 2 * word;
      const float factor = factors[row_of_element(i)];
      words[word] = hw::pack<Element>(values[i] * factor, values[i + 1] * factor);
    }
    store_fragment<kHow>(staging, row, column, words, lane);
  }
}

// `staging` is the warp's own, with 16 rows for each panel that is under way at once.
template <class Element, Staged kHow = Staged::kByMatrices, int kColumns, class Staging>
TS_DEVICE void store_rows(const hw::Accumulator<kColumns>& values, const RowPair& factors,
                          Staging& staging, const RowsTarget<Element>& target) {
  static_assert(kColumns % kStagedColumns == 0 && Staging::kColumns == kStagedColumns);
  constexpr int kAtOnce = Staging::kRows / kWarpRows * kStagedColumns;
  const int lane = late_lane();
  const int lane_row = lane / 8;
  const int lane_column = lane % 8 * 8;

  TS_UNROLL
  for (int first = 0; first < kColumns; first += kAtOnce) {
    const int panels = min_of(kAtOnce, kColumns - first) / kStagedColumns;
    TS_UNROLL
    for (int panel = 0; panel < kAtOnce / kStagedColumns; ++panel) {
      if (panel >= panels) continue;
      stage_panel<Element, kHow>(values, factors, first + panel * kStagedColumns, staging, lane,
                                 panel * kWarpRows);
    }
    hw::sync_warp();
    hw::Array<Chunk, Staging::kRows / 4> chunks;
    TS_UNROLL
    for (int i = 0; i < Staging::kRows / 4; ++i) {
      if (i >= 4 * panels) continue;
      chunks[i] = hw::load_shared<Chunk>(staging.at(4 * i + lane_row, lane_column));
    }
    hw::sync_warp();
    TS_UNROLL
    for (int i = 0; i < Staging::kRows / 4; ++i) {
      if (i >= 4 * panels) continue;
      const auto [row, head] = target.packing.within_slab(i % 4 * 4 + lane_row);
      const int column = first + i / 4 * kStagedColumns + lane_column;
      hw::store_global_if(row < target.rows && column < target.columns,
                          target.first + (row * target.stride + head * target.head_stride + column),
                          chunks[i]);
    }
  }
}

}  // namespace tilesieve::attn
