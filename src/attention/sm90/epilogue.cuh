// Sends a warp's 16 rows of an accumulator to global memory by TMA, so that the warp need not wait
// for the stores. No other warp is involved.
#pragma once

#include "attention/common/store_rows.cuh"
#include "attention/sm90/operands.cuh"

namespace tilesieve::attn::sm90 {

// What one store moves.
template <class Element>
using SentPanel = hw::Tile<Element, kWarpRows, kStagedColumns>;

// Before a warp ends, or reuses its staging. All lanes wait, which spares a branch.
TS_DEVICE void await_sent_rows(hw::Site site = {}) { hw::wait_stores_read<0>(site); }

// The first kChannels of `values`, to the channels from `first_channel`. The map clips rows and
// channels that do not exist.
template <int kChannels, class Element, class Sums, int kPanels>
TS_DEVICE void send_rows(const Sums& values, const RowPair& factors,
                         SentPanel<Element> (&staging)[kPanels], const RowMap& map,
                         const RowsAt& rows, int first_channel = 0) {
  const int lane = late_lane();
  TS_UNROLL
  for (int first = 0; first < kChannels; first += kPanels * kStagedColumns) {
    await_sent_rows();
    hw::sync_warp();
    TS_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      stage_panel<Element>(values, factors, first + panel * kStagedColumns, staging[panel], lane);
    }
    hw::fence_async_shared();
    hw::sync_warp();
    if (hw::elect_one()) {
      RowCorner corner = rows.in(map);
      TS_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        corner[0] = first_channel + first + panel * kStagedColumns;
        hw::tma_store(map.map(), corner, staging[panel].panel(0), hw::Eviction::kFirst);
      }
      hw::commit_stores();
    }
  }
}

}  // namespace tilesieve::attn::sm90
