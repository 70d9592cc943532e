// A matrix in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include <cstdint>

#include "hw/host_or_device.hpp"
#include "hw/hw.cuh"

namespace tilesieve::hw {

// The bytes that one wgmma sums over, in each row of a K-major operand.
inline constexpr int kWgmmaDepthBytes = 32;

// An operand's address as a descriptor holds it. In a cluster, the upper bits would name the block.
TS_DEVICE std::uint32_t descriptor_start(SharedAddress address) {
  return opaque((address.offset & 0x3ffffU) / 16);
}

// Columns are cut into panels of 128 bytes, one TMA box each. Within a panel, a row's eight
// 16-byte chunks are permuted by the row's number, so that a column spreads over all banks.
template <class Element, int kRowCount, int kColumnCount>
class alignas(1024) Tile {
 public:
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kElementBytes = sizeof(Element);
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelColumns = kRowBytes / kElementBytes;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);

  [[nodiscard]] TS_DEVICE SharedAddress panel(int index) const {
    return address_of(*this) + index * kPanelBytes;
  }

  [[nodiscard]] TS_DEVICE SharedAddress at(int row, int column) const {
    const int byte = column % kPanelColumns * kElementBytes;
    return panel(column / kPanelColumns) + row * kRowBytes + (byte ^ (row % 8 * 16));
  }

  // One of the tile's operands, as a function of the step along the summed axis.
  template <Major kMajor>
  struct Slices {
    std::uint32_t start;  // in units of 16 bytes, as in a descriptor

    TS_DEVICE SharedOperand<Element, kMajor> operator[](int step) const {
      constexpr int kStepsPerPanel = kRowBytes / kWgmmaDepthBytes;
      const int bytes = kMajor == Major::kK ? step / kStepsPerPanel * kPanelBytes +
                                                  step % kStepsPerPanel * kWgmmaDepthBytes
                                            : step * (kWgmmaDepthBytes / kElementBytes) * kRowBytes;
      constexpr std::uint32_t kPanelStride = (kMajor == Major::kK ? 1 : kPanelBytes / 16) << 16;
      constexpr std::uint64_t kEightRowStride = std::uint64_t{8 * kRowBytes / 16} << 32;
      constexpr std::uint64_t kSwizzle128Bytes = std::uint64_t{1} << 62;
      return {kSwizzle128Bytes | kEightRowStride | (start + (kPanelStride + bytes / 16))};
    }
  };

  // The rows from `first_row`, a multiple of 8, for a product that sums over columns.
  [[nodiscard]] TS_DEVICE Slices<Major::kK> rows_from(int first_row) const {
    return {descriptor_start(panel(0)) + first_row * (kRowBytes / 16)};
  }

  // The columns from `first_column`, a panel's first, for a product that sums over rows.
  [[nodiscard]] TS_DEVICE Slices<Major::kMN> columns_from(int first_column) const {
    return {descriptor_start(panel(0)) + first_column / kPanelColumns * (kPanelBytes / 16)};
  }

  // The same for panels that lie `bytes_apart` from `first` on.
  [[nodiscard]] static TS_DEVICE Slices<Major::kMN> columns_at(
      SharedAddress first, std::uint32_t bytes_apart = kPanelBytes) {
    return {descriptor_start(first) + ((bytes_apart / 16 - kPanelBytes / 16) << 16)};
  }

 private:
  [[maybe_unused]] std::byte bytes_[kBytes];
};

// Fills `tile` from the box at `corner` and those to its right. `filled` must expect kBytes.
template <class Element, int kRows, int kColumns, int kRank>
TS_DEVICE void load_tile(Tile<Element, kRows, kColumns>& tile, const TensorMap& map,
                         Coordinates<kRank> corner, Barrier& filled,
                         Eviction eviction = Eviction::kNormal, Site site = {}) {
  using Loaded = Tile<Element, kRows, kColumns>;
  TS_UNROLL
  for (int panel = 0; panel < Loaded::kPanels; ++panel) {
    tma_load(tile.panel(panel), map, corner, filled, eviction, site);
    corner[0] += Loaded::kPanelColumns;
  }
}

// Issues d (+)= a b over kSteps slices as one group. `a` is a tile's slices or an array of
// fragments.
template <int kSteps, class D, class A, class B>
TS_DEVICE void start_product(D& d, const A& a, const B& b, bool accumulate, Site site = {}) {
  wgmma_fence(site);
  TS_UNROLL
  for (int step = 0; step < kSteps; ++step)
    wgmma(d, a[step], b[step], accumulate || step > 0, site);
  wgmma_commit(site);
}

}  // namespace tilesieve::hw
