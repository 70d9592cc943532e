// What the backward pass keeps in global memory, for each block of rows of each head.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/common/row_terms.cuh"
#include "attention/common/work.cuh"
#include "attention/problem.hpp"

namespace tilesieve::attn {

inline constexpr int kBackwardGroups = 2;  // math warpgroups

// Sixteen rows' statistics lie so that a lane finds those of its four columns side by side.
TS_HOST_DEVICE constexpr int statistic_position(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
}

class BackwardWorkspace {
 public:
  BackwardWorkspace() = default;

  // With a null `memory`, good only for bytes().
  BackwardWorkspace(const Extents& size, int tile_rows, void* memory)
      : memory_(static_cast<std::byte*>(memory)),
        tile_rows_(tile_rows),
        row_blocks_(ceil_div(size.q_len, tile_rows)),
        slabs_(ceil_div(size.q_len, kWarpRows)),
        heads_(size.heads),
        head_dim_(size.head_dim) {
    const std::int64_t heads = std::int64_t{size.batch} * size.heads;
    terms_at_ = heads * slabs_ * kWarpRows * head_dim_ * kWord;
    statistics_at_ = terms_at_ + heads * row_blocks_ * tile_rows * int{sizeof(RowTerms)};
    turns_at_ = statistics_at_ + heads * row_blocks_ * 2 * tile_rows * kWord;
    tickets_at_ = turns_at_ + heads * row_blocks_ * kBackwardGroups * kWord;
  }

  [[nodiscard]] std::size_t bytes() const { return tickets_at_ + kWord; }

  // The fp32 sum of dQ so far, for the 16 rows from `row`, in the order of a warp's registers.
  [[nodiscard]] TS_DEVICE float* query_sums(int batch, int head, int row, int column) const {
    const std::int64_t slab = flat(batch, head) * slabs_ + row / kWarpRows;
    return reinterpret_cast<float*>(memory_) + (slab * head_dim_ + column) * kWarpRows;
  }

  // For each row its lse in base 2, then for each row its delta: dO . O less lse's own gradient.
  [[nodiscard]] TS_DEVICE float* statistics(int batch, int head, int row_block) const {
    return reinterpret_cast<float*>(memory_ + statistics_at_) +
           (flat(batch, head) * row_blocks_ + row_block) * 2 * tile_rows_;
  }

  // The same two numbers, negated, for the tensor cores.
  [[nodiscard]] TS_DEVICE RowTerms* terms(int batch, int head, int row_block) const {
    return reinterpret_cast<RowTerms*>(memory_ + terms_at_) +
           (flat(batch, head) * row_blocks_ + row_block) * tile_rows_;
  }

  // 1 + the key tile whose share of dQ this warpgroup's columns received last.
  [[nodiscard]] TS_DEVICE int* turn(int batch, int head, int row_block, int group) const {
    return reinterpret_cast<int*>(memory_ + turns_at_) +
           (flat(batch, head) * row_blocks_ + row_block) * kBackwardGroups + group;
  }

  [[nodiscard]] TS_DEVICE int* tickets() const {
    return reinterpret_cast<int*>(memory_ + tickets_at_);
  }

 private:
  static constexpr int kWord = 4;

  [[nodiscard]] TS_DEVICE std::int64_t flat(int batch, int head) const {
    return std::int64_t{batch} * heads_ + head;
  }

  std::byte* memory_ = nullptr;
  std::int64_t terms_at_ = 0;
  std::int64_t statistics_at_ = 0;
  std::int64_t turns_at_ = 0;
  std::int64_t tickets_at_ = 0;
  int tile_rows_ = 0;
  int row_blocks_ = 0;
  int slabs_ = 0;
  int heads_ = 0;
  int head_dim_ = 0;
};

}  // namespace tilesieve::attn
