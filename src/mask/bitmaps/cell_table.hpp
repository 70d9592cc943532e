// A mask's cells on the host, where irregular masks are put together.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "mask/bitmaps/pattern.hpp"
#include "mask/state.hpp"

namespace tilesieve::mask {

// A Bitmap with all of a key's rows in one word.
using Columns = std::array<std::uint64_t, kCellSide>;

// Bits `first` to 63, for any `first`.
constexpr std::uint64_t bits_from(int first) {
  return first >= kCellSide ? 0 : ~std::uint64_t{0} << max_of(first, 0);
}

Columns columns_of(const Bitmap& bitmap);

class CellTable {
 public:
  // Every pair starts out hidden. Of `shape`, the sizes and `causal` count. Where it has no q_len,
  // all rows from `settled_row` on are alike.
  explicit CellTable(const Form& shape, int settled_row = 0);

  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] int rows() const { return form_.q_len.value_or(form_.cells_down * kCellSide); }
  [[nodiscard]] Cells cells() const { return form_.cells({grid_.data(), bitmaps_}); }
  [[nodiscard]] Contents contents() const;

  // The index of a bitmap for this cell, which is added if it is new. Ignores the pairs that lie
  // outside the mask.
  int index_of(Columns hidden, int key_cell, int row_cell);

  int& at(int slice, int key_cell, int row_cell);

  // Copies `pattern`, which lies on `device`, to the cells from `origin` on. Waits for `stream`.
  void read(const Pattern& pattern, CellPlace origin, Device device, Stream stream);

  // The mask on `device`: intervals if they can hold it.
  [[nodiscard]] Mask finish(Device device, Stream stream) const;

 private:
  Form form_;
  std::vector<int> grid_;
  std::vector<Bitmap> bitmaps_;
  std::unordered_multimap<std::size_t, int> by_hash_;
};

// Calls visit(slice, key_cell) for each column of cells.
template <class Visit>
void for_each_column(const Form& form, Visit visit) {
  for (int slice = 0; slice < form.slice_count(); ++slice) {
    for (int key_cell = 0; key_cell < form.cells_across(); ++key_cell) visit(slice, key_cell);
  }
}

// Throws during a graph capture. `what` names the work that would have to wait.
void refuse_capture(const Queue& queue, const char* what);

}  // namespace tilesieve::mask
