// How tiles reach shared memory by cp.async, and from there the tensor cores.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "attention/work.cuh"
#include "hw/hw.cuh"
#include "hw/tile.cuh"

namespace tilesieve::attn::sm80 {

// Unsigned, so that dividing it takes one instruction.
TS_DEVICE unsigned own_index() { return hw::thread_index(); }

// One of kThreads threads that copy a tile. Eight copy 128 bytes of a row, which fill each bank
// once. What does not exist arrives as zeros, which serves odd lengths and head dims. The thread's
// index is opaque, or its addresses would hold registers between copies; so are the pointers, or
// the compiler would multiply each one out afresh.
template <class Element, int kThreads>
class Copier {
 public:
  static constexpr int kRowsAtOnce = kThreads / 8;

  [[nodiscard]] TS_DEVICE int index() const { return static_cast<int>(index_); }
  [[nodiscard]] TS_DEVICE int row() const { return static_cast<int>(index_ / 8); }
  [[nodiscard]] TS_DEVICE int column() const { return static_cast<int>(index_ % 8 * 8); }

  // Copies this thread's part of the tile's row `top + row()`. `from` is at its column().
  template <class Tile>
  TS_DEVICE void copy_row(Tile& tile, int top, const Element* from, bool exists, int channels,
                          hw::Site site = {}) const {
    const hw::SharedAddress to = tile.at(row(), column()) + top * Tile::kRowBytes;
    TS_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int first = panel * Tile::kPanelColumns;
      hw::copy_async(to + panel * Tile::kPanelBytes, from + first,
                     exists && column() < channels - first, site);
    }
  }

  // Where this thread's part of a head's first tile begins.
  [[nodiscard]] TS_DEVICE const Element* origin(const Operand& operand, int batch, int head) const {
    return hw::opaque(hw::opaque(operand.row<Element>(batch, 0, head)) +
                      (row() * operand.row_stride + column()));
  }

  // Fills `tile` with the rows from `first_row` of a head's [length, channels] matrix.
  template <class Tile>
  TS_DEVICE void copy_tile(Tile& tile, const Element* origin, std::int64_t stride,
                           unsigned first_row, int length, int channels, hw::Site site = {}) const {
    static_assert(Tile::kRows % kRowsAtOnce == 0);
    const Element* from = hw::opaque(origin + first_row * stride);
    const int left = length - static_cast<int>(first_row) - row();
    TS_UNROLL
    for (int top = 0; top < Tile::kRows; top += kRowsAtOnce) {
      if (top > 0) from = hw::opaque(from + kRowsAtOnce * stride);
      copy_row(tile, top, from, top < left, channels, site);
    }
  }

 private:
  unsigned index_ = hw::opaque(own_index()) % kThreads;
};

// Loads 16 x 16 squares of tiles as operands of hw::mma. Rows and columns are multiples of 16.
class SquareLoader {
 public:
  using Words = hw::Array<std::uint32_t, 4>;

  TS_DEVICE explicit SquareLoader(int lane) : lane_(lane) {}

  // A product's left operand, from a tile that holds it as it is, or transposed.
  template <class Element, int kRows, int kColumns>
  [[nodiscard]] TS_DEVICE hw::Fragment<Element> left(const hw::Tile<Element, kRows, kColumns>& tile,
                                                     int row, int column,
                                                     hw::Site site = {}) const {
    const Words words = hw::load_matrices(at<Quarters::kDownFirst>(tile, row, column), site);
    return {{words[0], words[1], words[2], words[3]}};
  }

  template <class Element, int kRows, int kColumns>
  [[nodiscard]] TS_DEVICE hw::Fragment<Element> left_transposed(
      const hw::Tile<Element, kRows, kColumns>& tile, int row, int column,
      hw::Site site = {}) const {
    const Words words =
        hw::load_transposed_matrices(at<Quarters::kAcrossFirst>(tile, row, column), site);
    return {{words[0], words[1], words[2], words[3]}};
  }

  // Likewise the right operand.
  template <class Tile>
  [[nodiscard]] TS_DEVICE Words right(const Tile& tile, int row, int column,
                                      hw::Site site = {}) const {
    return hw::load_transposed_matrices(at<Quarters::kDownFirst>(tile, row, column), site);
  }

  template <class Tile>
  [[nodiscard]] TS_DEVICE Words right_transposed(const Tile& tile, int row, int column,
                                                 hw::Site site = {}) const {
    return hw::load_matrices(at<Quarters::kAcrossFirst>(tile, row, column), site);
  }

 private:
  // The order in which ldmatrix takes a square's four 8 x 8 quarters.
  enum class Quarters : std::uint8_t { kDownFirst, kAcrossFirst };

  // The row that this lane names. It is Tile::at, arranged so that all squares share four registers
  // and differ by constants.
  template <Quarters kOrder, class Tile>
  [[nodiscard]] TS_DEVICE hw::SharedAddress at(const Tile& tile, unsigned row,
                                               unsigned column) const {
    const unsigned down = kOrder == Quarters::kDownFirst ? lane_ / 8 % 2 : lane_ / 16;
    const unsigned across = kOrder == Quarters::kDownFirst ? lane_ / 16 : lane_ / 8 % 2;
    const unsigned in_square = (down * 8 + lane_ % 8) * Tile::kRowBytes + (across ^ lane_ % 8) * 16;
    const unsigned in_panel = in_square ^ column % Tile::kPanelColumns * Tile::kElementBytes;
    return tile.panel(static_cast<int>(column / Tile::kPanelColumns)) +
           static_cast<int>(in_panel + row * Tile::kRowBytes);
  }

  unsigned lane_;
};

// A warp's part of a product: kSlabs times 16 rows.
template <int kSlabs, int kColumns>
using Sums = hw::Array<hw::Accumulator<kColumns>, kSlabs>;

// sums += A B over kDepth. left(slab, k) and right(k, column) give squares of A and B. Each square
// of B serves all the slabs: shared memory, not the tensor cores, limits a warp with only one.
template <int kDepth, int kSlabs, int kColumns, class Left, class Right>
TS_DEVICE void multiply_add(Sums<kSlabs, kColumns>& sums, Left left, Right right) {
  TS_UNROLL
  for (int k = 0; k < kDepth; k += kProductDepth) {
    hw::Array<decltype(left(0, 0)), kSlabs> a;
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) a[slab] = left(slab, k);
    TS_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      const auto b = right(k, column);
      TS_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) hw::mma(sums[slab], column, a[slab], b);
    }
  }
}

}  // namespace tilesieve::attn::sm80
