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
  int request;
  int kv_head;
  mask::Range keys;  // that the request sees
};

struct CacheSlot {
  int page;  // -1 for a key that is not to be read
  int offset;

  // A bad page number adds to `complaints`.
  static TS_DEVICE CacheSlot of(const Requests& requests, const KeyOwner& owner, int key,
                                int* complaints) {
    if (!owner.keys.contains(key)) return {-1, 0};
    const auto column = static_cast<int>(static_cast<unsigned>(key) / requests.page_size);
    const std::int64_t page = requests.page_table.at(column, owner.request);
    if (requests.is_page(page)) return {static_cast<int>(page), key - column * requests.page_size};
    hw::atomic_add(complaints, 1);
    return {-1, 0};
  }
};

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

// kRows rows of a tile that has kTileRows, and up to kPanels panels.
template <class Element, int kRows, int kTileRows, int kPanels>
class PagedRows {
 public:
  // Reads only the page table, so it need not wait for the tile to be free.
  TS_DEVICE PagedRows(const Requests& requests, const Pages& cache, const KeyOwner& owner,
                      int first_key, int* complaints)
      : cache_(cache) {
    const Strided::Index& strides = cache.tensor.strides;
    TS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int key = first_key + round * kRoundRows + lane_ % kRoundRows;
      const auto [page, offset] = CacheSlot::of(requests, owner, key, complaints);
      offsets_[round] =
          page < 0 ? kAbsent : page * strides[0] + offset * strides[1] + owner.kv_head * strides[2];
    }
  }

  // Commits one group of copies. Once the thread has waited for it, `widen` completes the rows.
  TS_DEVICE void copy_to(const TileRows& tile) {
    TS_NO_UNROLL
    for (int top = 0; top < kRows; top += kRoundRows) {
      const TileRows rows{tile.first + top * TileRows::kRowBytes, tile.panels};
      if (!cache_.is_aligned) [[unlikely]] {
        copy_round</*kAligned=*/false>(rows, cache_.is_fp8() ? 1 : 2);
      } else if (cache_.is_fp8()) {
        copy_round<true>(rows, 1);
      } else {
        copy_round<true>(rows, 2);
      }
      // An index that is not constant would move the array out of the registers.
      TS_UNROLL
      for (int round = 1; round < kRounds; ++round) offsets_[round - 1] = offsets_[round];
    }
    hw::commit_copies();
  }

  // A lane has left each 16 bytes of e4m3 in the first of the two chunks that they become. So the
  // conversion needs no other room and no barrier. It is exact.
  static TS_DEVICE void widen(const Pages& cache, const TileRows& tile) {
    if (!cache.is_fp8()) return;
    constexpr int kAtOnce = 2;  // whose loads are in flight together
    const int lane = hw::opaque(hw::lane_index());
    TS_NO_UNROLL
    for (int panel = 0; panel < tile.panels; ++panel) {
      const TileRows rows{tile.first + panel * kPanelBytes};
      TS_NO_UNROLL
      for (int top = lane / 4; top < kRows; top += 8 * kAtOnce) {
        const hw::SharedAddress left = rows.at(top, lane % 4 * 2);
        const hw::SharedAddress right = rows.at(top, lane % 4 * 2 + 1);
        hw::Array<Chunk, kAtOnce> stored;
        TS_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          stored[i] = hw::load_shared<Chunk>(left + 8 * i * TileRows::kRowBytes);
        TS_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const int down = 8 * i * TileRows::kRowBytes;
          hw::store_shared(left + down, widened(stored[i][0], stored[i][1]));
          hw::store_shared(right + down, widened(stored[i][2], stored[i][3]));
        }
      }
    }
  }

 private:
  // In a round, each lane knows where one row lies.
  static constexpr int kRoundRows = min_of(kRows, hw::kWarpSize);
  static constexpr int kRounds = kRows / kRoundRows;
  static constexpr int kPanelBytes = kTileRows * TileRows::kRowBytes;
  static constexpr int kChunkBytes = sizeof(Chunk);
  static constexpr std::int64_t kAbsent = INT64_MIN;
  static_assert(kRows % kRoundRows == 0 && kRows % 16 == 0);

  template <bool kAligned>
  TS_DEVICE void copy_round(const TileRows& tile, int element_bytes) const {
    const int lanes = 4 * element_bytes;  // that copy one row of a panel
    const int chunk = lane_ & (lanes - 1);
    const int left = cache_.channels() * element_bytes - chunk * kChunkBytes;
    const auto* const origin = static_cast<const std::uint8_t*>(cache_.tensor.data);
    const auto copy_row = [&](int row) {
      const auto low = hw::shuffle(static_cast<std::uint32_t>(offsets_[0]), row);
      const auto high = hw::shuffle(static_cast<int>(offsets_[0] >> 32), row);
      const bool exists = high != static_cast<int>(kAbsent >> 32);
      const std::int64_t offset = exists ? std::int64_t{high} << 32 | low : 0;
      const std::uint8_t* const from = origin + (offset * element_bytes + chunk * kChunkBytes);
      const hw::SharedAddress to = tile.at(row, chunk * (3 - element_bytes));
      const auto copy_panel = [&](int panel) {
        const int passed = panel * lanes * kChunkBytes;
        if constexpr (kAligned) {
          hw::copy_async(to + panel * kPanelBytes, from + passed, exists && passed < left);
        } else {
          hw::store_shared(to + panel * kPanelBytes,
                           load_bytes(from + passed, exists ? left - passed : 0));
        }
      };
      if constexpr (kAligned) {
        TS_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          if (panel < tile.panels) copy_panel(panel);
        }
      } else {
        TS_NO_UNROLL
        for (int panel = 0; panel < tile.panels; ++panel) copy_panel(panel);
      }
    };
    const int step = element_bytes == 1 ? 8 : 4;
    const int first = element_bytes == 1 ? lane_ / 4 : lane_ / 8;
    constexpr int kAtOnce = kAligned && kPanels <= 4 ? 2 : 1;
    TS_NO_UNROLL
    for (int top = 0; top < kRoundRows; top += kAtOnce * step) {
      TS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) copy_row(first + top + i * step);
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

  static TS_DEVICE Chunk widened(std::uint32_t first, std::uint32_t second) {
    Chunk words;
    TS_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] =
          hw::unpack_e4m3(static_cast<std::uint16_t>((i < 2 ? first : second) >> i % 2 * 16));
      if constexpr (!std::is_same_v<Element, Float16>) {
        const auto pair = hw::unpack<Float16>(words[i]);
        words[i] = hw::pack<Element>(pair[0], pair[1]);
      }
    }
    return words;
  }

  const Pages& cache_;
  int lane_ = hw::opaque(hw::thread_index()) & (hw::kWarpSize - 1);
  hw::Array<std::int64_t, kRounds> offsets_;  // of the rows, in elements
};

}  // namespace tilesieve::attn
