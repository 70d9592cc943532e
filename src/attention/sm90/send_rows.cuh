// Sends a warp's 16 rows of an accumulator to global memory by TMA, so that the warp need not wait
// for the stores. No other warp is involved.
#pragma once

#include "attention/common/store_rows.cuh"

namespace tilesieve::attn::sm90 {

// What one store moves.
template <class Element>
using SentPanel = hw::Tile<Element, kWarpRows, kStagedColumns>;

// Before a warp ends, or reuses its staging.
TS_DEVICE void await_sent_rows(hw::Site site = {}) {
  if (hw::elect_one()) hw::wait_stores_read<0>(site);
}

// The map clips rows and channels that do not exist.
template <class Element, int kColumns, int kPanels>
TS_DEVICE void send_rows(const hw::Accumulator<kColumns>& values, const RowPair& factors,
                         SentPanel<Element> (&staging)[kPanels], const hw::TensorMap& map,
                         hw::Coordinates<4> corner) {
  const int lane = late_lane();
  TS_UNROLL
  for (int first = 0; first < kColumns; first += kPanels * kStagedColumns) {
    await_sent_rows();
    hw::sync_warp();
    TS_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      stage_panel<Element>(values, factors, first + panel * kStagedColumns, staging[panel], lane);
    }
    hw::fence_async_shared();
    hw::sync_warp();
    if (hw::elect_one()) {
      TS_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        corner[0] = first + panel * kStagedColumns;
        hw::tma_store(map, corner, staging[panel].panel(0), hw::Eviction::kFirst);
      }
      hw::commit_stores();
    }
  }
}

}  // namespace tilesieve::attn::sm90
