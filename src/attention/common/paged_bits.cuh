// Which of a thread's scores a paged call hides.
#pragma once

#include <cstdint>

#include "attention/common/tile_bits.cuh"
#include "attention/schedule/paged.cuh"

namespace tilesieve::attn {

// The bits of a thread's keys in a tile, of `hidden`, whose first bit is the tile's key `first`.
template <int kKeys>
TS_DEVICE std::uint32_t own_bits(std::uint64_t hidden, int first, int lane) {
  std::uint32_t bits = 0;
  TS_UNROLL
  for (int word = 0; word < kKeys / 32; ++word) {
    const int ahead = first - 32 * word;
    // Without branches, which would cost the main loop its uniform registers.
    const std::uint64_t moved = hidden >> clamp_to(-ahead, 0, 63) << clamp_to(ahead, 0, 32);
    const std::uint32_t keys = ahead > -64 ? static_cast<std::uint32_t>(moved) : 0;
    // Of every eight keys the thread holds two. The product gathers those in the top byte.
    bits |= (keys >> lane % 4 * 2 & 0x03030303U) * 0x01041040U >> 24 << 8 * word;
  }
  return bits;
}

template <int kKeys>
TS_DEVICE HiddenScores<kKeys> hidden_in_request(const PagedSchedule& schedule,
                                                const PagedKeys& item, const Slab& slab,
                                                int first_key, int lane) {
  using Hidden = HiddenScores<kKeys>;
  const mask::HeadPacking& packing = schedule.tiling.packing;
  if (item.is_tree == 0) {
    return Hidden::by_band(schedule.requests.band, packing,
                           slab.queries.begin + item.to_position - first_key,
                           item.owner.keys.end - first_key, lane);
  }
  Hidden hidden;
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int token = slab.queries.begin + packing.within_slab(lane / 4 + 8 * row).query;
    const Sight sight = hw::load_global(schedule.sights + min_of(token, slab.queries.end - 1));
    hidden.rows[row] =
        Hidden::outside({sight.keys.begin - first_key, sight.keys.end - first_key}, lane) |
        own_bits<kKeys>(sight.hidden, sight.first_new - first_key, lane);
  }
  return hidden;
}

}  // namespace tilesieve::attn
