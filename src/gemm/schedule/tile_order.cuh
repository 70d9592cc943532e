// Which tile of the output each number stands for, in dense and grouped products alike.
//
// The tokens are cut into rows of tiles, and those are gathered into bands that share one matrix of
// weights. A band's tiles are numbered column by column, so those that run at one time find each
// other's operands in L2. A dense product's bands follow from its sizes. A grouped product's depend
// on the routing, so a small kernel lists them first: see list_bands.cuh.
#pragma once

#include "gemm/problem.hpp"
#include "gemm/schedule/band.hpp"
#include "gemm/schedule/fast_divisor.hpp"
#include "gemm/schedule/variant.hpp"
#include "hw/hw.cuh"

namespace tilesieve::gemm {

// A block's share of one tile.
struct Work {
  int batch;      // or the expert
  int token;      // the first row of the output
  int token_end;  // rows from here on are another expert's, or do not exist
  int channel;    // the first column
  int first_step;
  int steps;

  [[nodiscard]] TS_DEVICE bool is_empty() const { return token >= token_end; }

  // Of a whole tile's steps, those of one of the blocks that split K.
  [[nodiscard]] TS_DEVICE Work part(int rank, const FastDivisor& splits) const {
    const int first = steps * rank / splits;
    return {batch,   token, token_end,
            channel, first, static_cast<int>(steps * (rank + 1) / splits) - first};
  }
};

// A tile here is all that a cluster covers.
struct TileOrder {
  TileOrder(const Problem& problem, const Variant& variant, const Schedule& schedule)
      : list(static_cast<BandList*>(problem.routing.bands)),
        m(problem.m),
        steps(problem.steps()),
        tile_tokens(variant.tokens * schedule.cluster_m),
        tile_width(variant.width(problem.gated) * schedule.cluster_n),
        band_height(variant.layout == Layout::kNarrow ? kMaxLength : schedule.band),
        rows_of_batch(ceil_div(m, tile_tokens)),
        rows(problem.grouped ? most_tile_rows(problem, tile_tokens)
                             : rows_of_batch * problem.batch),
        columns(ceil_div(problem.n, tile_width)),
        by_columns(columns),
        by_band_height(band_height),
        by_rows_of_batch(rows_of_batch),
        by_cluster_blocks(schedule.cluster_blocks()) {}

  // In a grouped product, the last of these may be empty.
  [[nodiscard]] TS_HOST_DEVICE int most_tiles() const { return rows * columns; }

  // In a grouped product, these two read what the previous kernel writes.
  [[nodiscard]] TS_DEVICE int tiles() const {
    return (list != nullptr ? hw::load_global(&list->rows) : rows) * columns;
  }

  [[nodiscard]] TS_DEVICE Work tile(unsigned index) const {
    const unsigned row = index / by_columns;
    const Band band = list != nullptr ? hw::load_global(list->of_row(row)) : dense_band(row);
    const unsigned in_band = index - band.first_row * columns;
    const auto down = static_cast<int>(in_band % band.height);
    const auto across = static_cast<int>(in_band / band.height);
    return {band.batch,
            band.token + down * tile_tokens,
            band.token_end,
            (band.is_odd != 0 ? columns - 1 - across : across) * tile_width,
            0,
            steps};
  }

  // The band of the `row`-th of a matrix's `own_rows` rows of tiles, which cover `token` to
  // `token_end` and come after `rows_before` others.
  [[nodiscard]] TS_DEVICE Band band_in(int batch, int token, int token_end, int rows_before,
                                       int own_rows, unsigned row) const {
    const int number = row / by_band_height;
    const int first = number * band_height;
    return {batch,
            token + first * tile_tokens,
            token_end,
            rows_before + first,
            min_of(band_height, own_rows - first),
            number % 2};
  }

  BandList* list;  // null in a dense product
  int m;
  int steps;
  int tile_tokens;
  int tile_width;
  int band_height;
  int rows_of_batch;
  int rows;  // at most
  int columns;
  FastDivisor by_columns;
  FastDivisor by_band_height;
  FastDivisor by_rows_of_batch;
  FastDivisor by_cluster_blocks;

 private:
  [[nodiscard]] TS_DEVICE Band dense_band(unsigned row) const {
    const int batch = row / by_rows_of_batch;
    const int rows_before = batch * rows_of_batch;
    return band_in(batch, 0, m, rows_before, rows_of_batch, row - rows_before);
  }
};

}  // namespace tilesieve::gemm
