// How a warp gathers keys or values from pages into a tile, with cp.async. It serves any page size,
// dtype and alignment. Rows that a request does not see arrive as zeros, and are never read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "attention/fragments.cuh"
#include "attention/kv/pages.hpp"
#include "attention/kv/requests.hpp"
#include "hw/hw.cuh"

namespace tilesieve::attn {

// Whose keys a work item reads.
struct alignas(16) KeyOwner {
  int request;  // or, where keys are packed, its first one
  int kv_head;
  mask::Range keys;  // that the request sees
};

struct CacheSlot {
  int page;  // -1 for a key that is not to be read
  int offset;
};

// Of kCount keys, `apart` from each other. A bad page number adds to `complaints`.
template <int kCount>
TS_DEVICE hw::Array<CacheSlot, kCount> find_slots(const Requests& requests, const KeyOwner& owner,
                                                  int first_key, int apart, int* complaints) {
  hw::Array<std::int64_t, kCount> pages{};
  hw::Array<CacheSlot, kCount> slots{};
  if (requests.is_packed()) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int key = first_key + i * apart;
      slots[i] = {owner.keys.contains(key) ? 0 : -1, owner.request + key};
    }
    return slots;
  }
  // With no branch between them, the loads are in flight together.
  const auto load_pages = [&](auto type) {
    TS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int key = clamp_to(first_key + i * apart, owner.keys.begin, owner.keys.end - 1);
      const auto column = static_cast<int>(static_cast<unsigned>(key) / requests.page_size);
      pages[i] = requests.page_table.load<decltype(type)>(column, owner.request);
      slots[i].offset = key - column * requests.page_size;
    }
  };
  if (!owner.keys.empty())
    requests.page_table.is_wide ? load_pages(std::int64_t{}) : load_pages(std::int32_t{});
  bool any_bad = false;
  TS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const bool is_seen = owner.keys.contains(first_key + i * apart);
    slots[i].page = is_seen && requests.is_page(pages[i]) ? static_cast<int>(pages[i]) : -1;
    any_bad |= is_seen && slots[i].page < 0;
  }
  if (any_bad) hw::atomic_add(complaints, 1);
  return slots;
}

// Where a warp's rows go, in a tile of 16-bit elements: see hw::Tile.
struct TileRows {
  static constexpr int kRowBytes = 128;

  hw::SharedAddress first;  // of a row whose number is a multiple of 8
  int panels;

  template <class Tile>
  static TS_DEVICE TileRows of(const Tile& tile, int first_row = 0) {
    return {tile.panel(0) + first_row * kRowBytes, Tile::kPanels};
  }

  [[nodiscard]] TS_DEVICE hw::SharedAddress at(int row, int chunk) const {
    return first + (row * kRowBytes + (chunk ^ (row & 7)) * int{sizeof(Chunk)});
  }
};

// kRows rows of a tile that has kTileRows, and up to kPanels panels. Bytes arrive as they are
// stored, 128 of a row to a panel. Those of e4m3 leave every second panel free for `widen`.
template <class Element, int kRows, int kTileRows, int kPanels>
class PagedRows {
 public:
  // Reads only the page table, so it need not wait for the tile to be free.
  TS_DEVICE PagedRows(const Requests& requests, const Pages& cache, const KeyOwner& owner,
                      int first_key, int* complaints)
      : cache_(cache) {
    const Strided::Index& strides = cache.tensor.strides;
    const auto slots = find_slots<kRounds>(requests, owner, first_key + lane_ % kRoundRows,
                                           kRoundRows, complaints);
    TS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const auto [page, offset] = slots[round];
      const std::int64_t elements =
          page * strides[0] + offset * strides[1] + owner.kv_head * strides[2];
      offsets_[round] = page < 0 ? kAbsent : elements * (cache.is_fp8() ? 1 : 2);
    }
  }

  // Commits one group of copies. Once the whole warp has waited for it, `widen` completes the rows.
  TS_DEVICE void copy_to(const TileRows& tile) {
    TS_NO_UNROLL
    for (int top = 0; top < kRows; top += kRoundRows) {
      const TileRows rows{tile.first + top * TileRows::kRowBytes, tile.panels};
      if (!cache_.is_aligned) [[unlikely]] {
        copy_round</*kAligned=*/false>(rows, cache_.panels_apart());
      } else if (cache_.is_fp8()) {
        copy_round<true>(rows, 2);
      } else {
        copy_round<true>(rows, 1);
      }
      // An index that is not constant would move the array out of the registers.
      TS_UNROLL
      for (int round = 1; round < kRounds; ++round) offsets_[round - 1] = offsets_[round];
    }
    hw::commit_copies();
  }

  // Converts e4m3 in place, exactly. The second half of a row's bytes goes to the next panel.
  static TS_DEVICE void widen(const TileRows& tile) {
    TS_NO_UNROLL
    for (int panel = 0; panel + 1 < tile.panels; panel += 2)
      widen_panels<2>({tile.first + panel * kPanelBytes});
    if (tile.panels % 2 != 0) widen_panels<1>({tile.first + (tile.panels - 1) * kPanelBytes});
  }

 private:
  // In a round, each lane knows where one row lies.
  static constexpr int kRoundRows = min_of(kRows, hw::kWarpSize);
  static constexpr int kRounds = kRows / kRoundRows;
  static constexpr int kPanelBytes = kTileRows * TileRows::kRowBytes;
  static constexpr int kChunkBytes = sizeof(Chunk);
  static constexpr std::int64_t kAbsent = INT64_MIN;
  static_assert(kRows % kRoundRows == 0 && kRows % 16 == 0);

  // Eight lanes copy one row of a panel.
  template <bool kAligned>
  TS_DEVICE void copy_round(const TileRows& tile, int panels_apart) const {
    const int chunk = lane_ % 8;
    const int left = cache_.row_bytes() - chunk * kChunkBytes;
    const auto* const origin =
        static_cast<const std::uint8_t*>(cache_.tensor.data) + chunk * kChunkBytes;
    const auto copy_row = [&](int row) {
      const auto low = hw::shuffle(static_cast<std::uint32_t>(offsets_[0]), row);
      const auto high = hw::shuffle(static_cast<int>(offsets_[0] >> 32), row);
      const bool exists = high != static_cast<int>(kAbsent >> 32);
      const std::uint8_t* const from = origin + (std::int64_t{exists ? high : 0} << 32 | low);
      const hw::SharedAddress to = tile.at(row, chunk);
      const auto copy_panel = [&](int panel) {
        const int passed = panel / panels_apart * TileRows::kRowBytes;
        if constexpr (kAligned) {
          hw::copy_async(to + panel * kPanelBytes, from + passed, exists && passed < left);
        } else {
          hw::store_shared(to + panel * kPanelBytes,
                           load_bytes(from + passed, exists ? left - passed : 0));
        }
      };
      if constexpr (kAligned) {
        TS_UNROLL
        for (int panel = 0; panel < kPanels; panel += panels_apart) {
          if (panel < tile.panels) copy_panel(panel);
        }
      } else {
        TS_NO_UNROLL
        for (int panel = 0; panel < tile.panels; panel += panels_apart) copy_panel(panel);
      }
    };
    constexpr int kAtOnce = kAligned && kPanels <= 4 ? 4 : 1;
    TS_NO_UNROLL
    for (int top = 0; top < kRoundRows; top += 4 * kAtOnce) {
      TS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) copy_row(lane_ / 8 + top + 4 * i);
    }
  }

  // The first `count` bytes, and then zeros.
  static TS_DEVICE Chunk load_bytes(const std::uint8_t* from, int count) {
    Chunk words{};
    TS_UNROLL
    for (int i = 0; i < kChunkBytes; ++i) {
      if (i < count) words[i / 4] |= std::uint32_t{hw::load_constant(from + i)} << i % 4 * 8;
    }
    return words;
  }

  // Four lanes share a row, and all read it before any writes.
  template <int kCount>
  static TS_DEVICE void widen_panels(const TileRows& rows) {
    const int lane = hw::opaque(hw::lane_index());
    const int chunk = lane / 8;
    TS_NO_UNROLL
    for (int top = 0; top < kRows; top += 16) {
      const auto at = [&](int i, int place) {
        return rows.at(lane % 8, place) + (top + i % 2 * 8) * TileRows::kRowBytes;
      };
      hw::Array<Chunk, 2 * kCount> stored;
      TS_UNROLL
      for (int i = 0; i < 2 * kCount; ++i)
        stored[i] = hw::load_shared<Chunk>(at(i, i / 2 * 4 + chunk));
      hw::sync_warp();
      TS_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        const int over = i / 2 * kPanelBytes;
        hw::store_shared(at(i, 2 * chunk) + over, widened(stored[i][0], stored[i][1]));
        hw::store_shared(at(i, 2 * chunk + 1) + over, widened(stored[i][2], stored[i][3]));
      }
    }
  }

  static TS_DEVICE Chunk widened(std::uint32_t first, std::uint32_t second) {
    Chunk words;
    TS_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] =
          hw::unpack_e4m3(static_cast<std::uint16_t>((i < 2 ? first : second) >> i % 2 * 16));
      if constexpr (!std::is_same_v<Element, Float16>) {
        // The floats' lower halves are zeros.
        const auto pair = hw::unpack<Float16>(words[i]);
        words[i] = hw::permute_bytes(same_bits<std::uint32_t>(pair[0]),
                                     same_bits<std::uint32_t>(pair[1]), 0x7632);
      }
    }
    return words;
  }

  const Pages& cache_;
  int lane_ = hw::opaque(hw::thread_index()) & (hw::kWarpSize - 1);
  hw::Array<std::int64_t, kRounds> offsets_;  // of the rows, in bytes
};

}  // namespace tilesieve::attn
