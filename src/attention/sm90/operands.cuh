// How tiles of [batch, rows, heads, channels] tensors reach shared memory.
#pragma once

#include <cstdint>

#include "attention/kv/row_map.cuh"
#include "attention/problem.hpp"
#include "attention/work.cuh"
#include "hw/hw.cuh"
#include "hw/ring.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm90 {

// The rows that one warpgroup multiplies.
inline constexpr int kWarpgroupRows = 64;

// A dense [batch, heads, rows, channels] array.
inline Operand head_after_head(void* data, std::int64_t heads, std::int64_t rows, int channels) {
  return {data, heads * rows * channels, channels, rows * channels};
}

struct InputMaps {
  RowMap q, k, v;
};

template <class Tile>
RowMap map_q(const ForwardProblem& problem, int shift = 0, int box_rows = Tile::kRows) {
  const Extents& size = problem.size;
  return RowMap::of<Tile>(problem.q, size.batch, size.q_len, size.heads, size.head_dim, shift,
                          box_rows);
}

template <class Tile>
RowMap map_k(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  return RowMap::of<Tile>(problem.k, size.batch, size.kv_len, size.kv_heads, size.head_dim);
}

template <class Tile>
RowMap map_v(const ForwardProblem& problem) {
  const Extents& size = problem.size;
  return RowMap::of<Tile>(problem.v, size.batch, size.kv_len, size.kv_heads, size.value_dim);
}

TS_DEVICE void stamp_detail(hw::Stage stage) {
  if (hw::kTracesDetail) hw::stamp(stage);
}

// What a block does before it splits into roles.
template <class SharedMemory, class... Options>
TS_DEVICE void start_block(const InputMaps& maps, SharedMemory& shared, const Options&... options) {
  if (hw::thread_index() == 0) {
    hw::prefetch_tensor_map(maps.q.map());
    hw::prefetch_tensor_map(maps.k.map());
    hw::prefetch_tensor_map(maps.v.map());
    shared.init_barriers(options...);
    hw::fence_barrier_init();
  }
  hw::sync_block();
}

// Rows of one head, up to the end of their sequence.
struct RowsAt {
  int batch;
  mask::Range rows;
  int head;

  [[nodiscard]] TS_DEVICE RowCorner in(const RowMap& map) const {
    return map.corner(batch, rows, head);
  }
};

// The same plan, with a tile that the compiler knows: that spares the schedulers their divisions.
template <int kRows, int kKeys>
TS_DEVICE mask::Plan with_tile(mask::Plan plan) {
  plan.tiling.tile = {kRows, kKeys};
  return plan;
}

// Starts a tile on its way into L2.
template <class Tile>
TS_DEVICE void prefetch_tile(const RowMap& map, RowsAt rows) {
  RowCorner at = rows.in(map);
  TS_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    at[0] = panel * Tile::kPanelColumns;
    hw::tma_prefetch(map.map(), at);
  }
}

// Loads the next stage of a ring of tiles, once its readers have released it.
template <class Tile, int kDepth>
TS_DEVICE void refill(hw::RingWriter<kDepth>& ring, Tile (&tiles)[kDepth], const RowMap& map,
                      RowsAt at, hw::Eviction eviction = hw::Eviction::kNormal,
                      hw::Site site = {}) {
  hw::stamp(hw::Stage::kWaitForReaders);
  const int stage = ring.acquire(site);
  hw::stamp(hw::Stage::kLoad);
  hw::load_tile(tiles[stage], map.map(), at.in(map), ring.expect(Tile::kBytes, site), eviction,
                site);
}

}  // namespace tilesieve::attn::sm90
