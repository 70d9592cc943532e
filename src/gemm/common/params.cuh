// What every product kernel is told, and how its tiles are numbered.
#pragma once

#include "gemm/common/activation.cuh"
#include "gemm/common/variant.hpp"
#include "gemm/problem.hpp"

namespace tilesieve::gemm {

// A block's share of one tile.
struct Work {
  int batch;
  int token;    // the first row of the output
  int channel;  // its first column
  int first_step;
  int steps;
};

// Counted in clusters.
struct TileIndex {
  int batch;
  int m;
  int n;
};

struct ProductParams {
  ProductParams(const Problem& problem, const Variant& variant, const Schedule& schedule)
      : problem(problem),
        schedule(schedule),
        smooth_gate(problem.activation),
        steps(problem.steps()),
        width(variant.width(problem.gated)),
        tiles_m(ceil_div(problem.m, variant.tokens * schedule.cluster_m)),
        tiles_n(ceil_div(problem.n, width * schedule.cluster_n)),
        stores_quads(problem.out.rows_are_aligned(4 * size_of(problem.out.dtype))) {}

  [[nodiscard]] TS_HOST_DEVICE int clusters() const { return tiles_m * tiles_n * problem.batch; }

  // Consecutive tiles cover a compact patch of the output, so that those that run at one time find
  // each other's operands in L2.
  [[nodiscard]] TS_DEVICE TileIndex tile_in_bands(unsigned index) const {
    const unsigned per_batch = tiles_m * tiles_n;
    const unsigned in_batch = index % per_batch;
    const unsigned band_tiles = schedule.band * tiles_n;
    const unsigned band = in_batch / band_tiles;
    const unsigned in_band = in_batch % band_tiles;
    const unsigned height = min_of<unsigned>(schedule.band, tiles_m - band * schedule.band);
    // Every other band runs backwards, to start on the weights that are still in L2.
    const unsigned n = band % 2 == 0 ? in_band / height : tiles_n - 1 - in_band / height;
    return {static_cast<int>(index / per_batch),
            static_cast<int>(band * schedule.band + in_band % height), static_cast<int>(n)};
  }

  Problem problem;
  Schedule schedule;
  SmoothGate smooth_gate;
  int steps;
  int width;    // the output's columns in a tile
  int tiles_m;  // counted in clusters
  int tiles_n;
  bool stores_quads;  // four neighbours in the output can be stored as one
};

// Calls visit(a's format, b's format). Formats are part of an instruction, so each pair is code of
// its own.
template <Variant kVariant, class Visit>
TS_DEVICE void with_formats(const Problem& problem, Visit visit) {
  if constexpr (kVariant.for_e5m2) {
    if (problem.a.matrix.dtype == DType::kFloat8E4M3) return visit(Float8E4M3{}, Float8E5M2{});
    if (problem.b.matrix.dtype == DType::kFloat8E4M3) return visit(Float8E5M2{}, Float8E4M3{});
    visit(Float8E5M2{}, Float8E5M2{});
  } else {
    visit(Float8E4M3{}, Float8E4M3{});
  }
}

}  // namespace tilesieve::gemm
