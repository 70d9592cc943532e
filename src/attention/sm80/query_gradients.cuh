// What becomes of a warp's piece of dQ. A row block's first share is stored, so nothing is zeroed
// beforehand; the others are added in L2; the last fetches the sum and finishes dQ, so nothing is
// converted afterwards. The block holds the rows' turn meanwhile.
#pragma once

#include <cstdint>

#include "attention/sm80/backward_steps.cuh"
#include "attention/sm80/tiles.cuh"

namespace tilesieve::attn::sm80 {

// The running sums are whole slabs, kHeadDim wide. `top` counts from the step's first row.
template <class Element, int kHeadDim, int kSlabs, int kColumns>
TS_DEVICE void hand_over_share(const BackwardParams& params, const BackwardStep& step, int top,
                               int first_column, Sums<kSlabs, kColumns>& share) {
  const int lane = late_lane();
  const mask::Range rows = step.rows.after(top);
  float* const sums = params.workspace.query_sums(step.slab + top / kWarpRows, first_column) + lane;
  // Calls visit(an element of the share, the address of its running sum).
  const auto for_each_sum = [&](auto visit) {
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab * kWarpRows >= rows.size()) break;
      TS_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) {
        visit(share[slab][i], sums + (slab * kWarpRows * kHeadDim + i * hw::kWarpSize));
      }
    }
  };
  if (!step.closes()) {
    if (step.follows()) {
      for_each_sum([](float value, float* sum) { hw::add_global(sum, value); });
    } else {
      for_each_sum([](float value, float* sum) { hw::store_global(sum, value); });
    }
    return;
  }
  if (step.follows()) {
    for_each_sum([](float& value, const float* sum) { value += hw::load_global(sum); });
  }
  TS_UNROLL
  for (int eighth = 0; eighth < 2 * kSlabs; ++eighth) {
    const int row = rows.begin + 8 * eighth + lane / 4;
    if (row >= rows.end) break;
    auto* const pairs = reinterpret_cast<std::uint32_t*>(hw::opaque(
        params.d_q.row<Element>(step.batch, row, step.head) + first_column + lane % 4 * 2));
    const auto& values = share[eighth / 2];
    TS_UNROLL
    for (int column = 0; column < kColumns; column += 8) {
      const int i = column / 2 + eighth % 2 * 2;
      const std::uint32_t pair = hw::pack<Element>(values[i] * params.gradient_scale,
                                                   values[i + 1] * params.gradient_scale);
      if (column < params.size.head_dim - first_column) hw::store_global(pairs + column / 2, pair);
    }
  }
}

}  // namespace tilesieve::attn::sm80
