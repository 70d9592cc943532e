// How TMA moves rows of a dense [batch, rows, heads, channels] tensor, up to the end of their
// sequence. Hidden weights are zeros, but 0 x NaN is NaN, so a neighbour's rows must not be read.
//
// TMA clips a box only at the ends of the map's axes. So the rows lie on a window, whose end clips,
// and one more axis moves that end to any row of any batch entry. A last one takes the window's
// length off again: coordinates cannot be negative, but addresses wrap around at 2^64.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "hw/backed_map.cuh"
#include "mask/intervals/intervals.hpp"

namespace tilesieve::attn {

using RowCorner = hw::Coordinates<5>;

class RowMap {
 public:
  // A box is one panel of `Tile` wide. Its `box_rows` rows hold 2^shift heads of each query.
  template <class Tile>
  static RowMap of(const Operand& operand, int batch, int rows, int heads, int channels,
                   int shift = 0, int box_rows = Tile::kRows) {
    constexpr int kBytes = Tile::kElementBytes;
    const RowSteps steps = RowSteps::of(operand, batch, rows, kBytes);
    const std::int64_t row_bytes = steps.per_row * steps.bytes;
    const std::int64_t head_bytes = operand.head_stride * kBytes;
    RowMap map;
    map.per_batch_ = static_cast<int>(steps.per_batch);
    map.per_row_ = static_cast<int>(steps.per_row);
    const hw::TensorMapSpec spec{
        .data = operand.data,
        .element_bytes = kBytes,
        .rank = 5,
        .extents = {channels, heads, kWindow, steps.count(batch, rows) + 1, kWindow + 1},
        .byte_strides = {kBytes, head_bytes, row_bytes, steps.bytes, kWrapBytes - row_bytes},
        .box = {Tile::kPanelColumns, 1 << shift, box_rows >> shift, 1, 1},
        .swizzle = hw::Swizzle::k128Bytes};
    map.map_ = hw::make_tensor_map(spec, steps.count(batch, rows - 1) * steps.bytes +
                                             (heads - 1) * head_bytes + channels * kBytes);
    return map;
  }

  [[nodiscard]] TS_DEVICE const hw::TensorMap& map() const { return map_; }

  // What lies past the rows or the channels loads as zeros, and is not stored.
  [[nodiscard]] TS_DEVICE RowCorner corner(int batch, mask::Range rows, int head) const {
    return {0, head, kWindow - (rows.end - rows.begin), batch * per_batch_ + rows.end * per_row_,
            kWindow};
  }

 private:
  static constexpr int kWindow = 1 << 30;
  static constexpr std::int64_t kWrapBytes = std::int64_t{1} << 34;
  static_assert(RowSteps::kStrideLimitBytes <= kWrapBytes);

  hw::TensorMap map_;
  int per_batch_;
  int per_row_;
};

}  // namespace tilesieve::attn
