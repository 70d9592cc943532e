// How tiles of [batch, rows, heads, channels] tensors reach shared memory.
#pragma once

#include <cstdint>
#include <utility>

#include "attention/common/work.cuh"
#include "attention/problem.hpp"
#include "hw/hw.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

// The rows that one warpgroup multiplies.
inline constexpr int kWarpgroupRows = 64;

// Rows and channels past the tensor's end load as zeros, which serves odd lengths and head dims.
// With a `pack_shift`, each row of the box is followed by those of the next heads.
template <class Tile>
hw::TensorMap map_operand(const Operand& operand, int batch, int rows, int heads, int channels,
                          int pack_shift = 0) {
  constexpr int kBytes = Tile::kElementBytes;
  hw::TensorMapSpec spec{
      .data = operand.data,
      .element_bytes = kBytes,
      .rank = 4,
      .extents = {channels, rows, heads, batch},
      .byte_strides = {kBytes, operand.row_stride * kBytes, operand.head_stride * kBytes,
                       operand.batch_stride * kBytes},
      .box = {Tile::kPanelColumns, Tile::kRows >> pack_shift, 1 << pack_shift, 1},
      .swizzle = hw::Swizzle::k128Bytes,
  };
  if (pack_shift > 0) {
    std::swap(spec.extents[1], spec.extents[2]);
    std::swap(spec.byte_strides[1], spec.byte_strides[2]);
    std::swap(spec.box[1], spec.box[2]);
  }
  return hw::make_tensor_map(spec);
}

// A dense [batch, heads, rows, channels] array.
inline Operand head_after_head(void* data, std::int64_t heads, std::int64_t rows, int channels) {
  return {data, heads * rows * channels, channels, rows * channels};
}

struct InputMaps {
  hw::TensorMap q, k, v;
};

template <class Tile>
hw::TensorMap map_q(const ForwardProblem& problem, int pack_shift = 0) {
  const Extents& size = problem.size;
  return map_operand<Tile>(problem.q, size.batch, size.q_len, size.heads, size.head_dim,
                           pack_shift);
}

template <class Tile>
hw::TensorMap map_k(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  return map_operand<Tile>(problem.k, size.batch, size.kv_len, size.kv_heads, size.head_dim);
}

template <class Tile>
hw::TensorMap map_v(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  return map_operand<Tile>(problem.v, size.batch, size.kv_len, size.kv_heads, size.value_dim);
}

TS_DEVICE void stamp_detail(hw::Stage stage) {
  if (hw::kTracesDetail) hw::stamp(stage);
}

// What a block does before it splits into roles.
template <class SharedMemory>
TS_DEVICE void start_block(const InputMaps& maps, SharedMemory& shared) {
  if (hw::thread_index() == 0) {
    hw::prefetch_tensor_map(maps.q);
    hw::prefetch_tensor_map(maps.k);
    hw::prefetch_tensor_map(maps.v);
    shared.init_barriers();
    hw::fence_barrier_init();
  }
  hw::sync_block();
}

TS_DEVICE int packed_head(int row, int pack_shift) { return row & ((1 << pack_shift) - 1); }

// With a `pack_shift`, `row` counts through the packed heads too.
TS_DEVICE hw::Coordinates<4> corner(int batch, int row, int head, int pack_shift = 0) {
  if (pack_shift == 0) return {0, row, head, batch};
  return {0, head + packed_head(row, pack_shift), row >> pack_shift, batch};
}

// Starts a tile on its way into L2.
template <class Tile>
TS_DEVICE void prefetch_tile(const hw::TensorMap& map, hw::Coordinates<4> at) {
  TS_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    hw::tma_prefetch(map, hw::Coordinates<4>{panel * Tile::kPanelColumns, at[1], at[2], at[3]});
  }
}

// Loads the next stage of a ring of tiles, once its readers have released it. If they read it with
// ordinary loads, those need a fence.
template <class Tile, int kDepth>
TS_DEVICE void refill(hw::RingWriter<kDepth>& ring, Tile (&tiles)[kDepth], const hw::TensorMap& map,
                      hw::Coordinates<4> at, hw::Eviction eviction = hw::Eviction::kNormal,
                      bool after_loads = false, hw::Site site = {}) {
  hw::stamp(hw::Stage::kWaitForReaders);
  const int stage = ring.acquire(site);
  hw::stamp(hw::Stage::kLoad);
  if (after_loads) hw::fence_async_shared();
  hw::load_tile(tiles[stage], map, at, ring.expect(Tile::kBytes, site), eviction, site);
}

}  // namespace tilesieve::attn::sm90
