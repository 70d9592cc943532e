// What every product kernel is told.
#pragma once

#include "gemm/common/activation.cuh"
#include "gemm/problem.hpp"
#include "gemm/schedule/tile_order.cuh"

namespace tilesieve::gemm {

struct ProductParams {
  ProductParams(const Problem& problem, const Variant& variant, const Schedule& schedule)
      : problem(problem),
        schedule(schedule),
        smooth_gate(problem.activation),
        order(problem, variant, schedule),
        width(variant.width(problem.gated)),
        stores_quads(problem.out.rows_are_aligned(4 * size_of(problem.out.dtype))),
        is_plain(!problem.gated && problem.activation == Activation::kNone &&
                 size_of(problem.out.dtype) == 2 && stores_quads && problem.n % 4 == 0) {}

  Problem problem;
  Schedule schedule;
  SmoothGate smooth_gate;
  TileOrder order;
  int width;          // the output's columns in a block's tile
  bool stores_quads;  // four neighbours in the output can be stored as one
  bool is_plain;      // the output is whole such quads of 16 bits, without a gate or an activation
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
