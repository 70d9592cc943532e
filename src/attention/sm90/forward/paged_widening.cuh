// The warps that convert an e4m3 cache's tiles for the narrow kernel. A loader alone would keep a
// stage for longer than its copies take, so each of these takes a few rows of every tile.
#pragma once

#include "attention/sm90/forward/paged_layout.cuh"

namespace tilesieve::attn::sm90 {

template <class F>
TS_DEVICE void widen_tiles(typename F::SharedMemory& shared, int warp) {
  constexpr int kOwnRows = F::kKeys / F::kWideners;
  using Rows = PagedRows<typename F::Element, kOwnRows, F::kKeys, F::KeyTile::kPanels>;
  ForwardSteps<Readers::kWarp, F> steps(shared.queue);
  hw::RingReader landed_keys(shared.landed_keys);
  hw::RingReader landed_values(shared.landed_values);
  hw::RingWriter keys(shared.key_ring);
  hw::RingWriter values(shared.value_ring);
  const auto widen = [&](auto& landed, auto& tiles, auto& ring, bool exists) {
    const int stage = landed.wait_filled();
    landed.skip();
    if (exists) Rows::widen(TileRows::of(tiles[stage], warp * kOwnRows));
    hw::fence_async_shared();
    ring.publish_as_warp();
  };
  for (bool opening = true, stops = false; !stops; opening = false) {
    stops = steps.next().flags.stop();
    widen(landed_keys, shared.keys, keys, !stops);
    if (!opening) widen(landed_values, shared.output.values, values, true);
  }
}

}  // namespace tilesieve::attn::sm90
